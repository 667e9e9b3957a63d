#include "runs/measuring/bench_groups.h"

#include <algorithm>

#include "framework/core/reporting.h"
#include "framework/distributed/world.h"
#include "framework/objectives/replies.h"
#include "runs/training/defaults.h"
#include "runs/training/memory.h"
#include "runs/training/objectives.h"

namespace backspool {

void invent_groups(Plan& plan, const BenchOptions& options) {
  TrainConfig& config = plan.config;
  const int64_t prompt = options.prompt_tokens.value_or(256);
  const int64_t reply = options.new_tokens.value_or(config.objective.max_new_tokens);
  DecoderSpec& spec = plan.model.spec;
  spec.context = std::max(spec.context, prompt + reply);
  config.block_size = config.shape.block_size = prompt + reply;
  if (config.objective.name == "grpo" && !config.objective.reward.is_set())
    config.objective.reward.reward = "function";
  uint64_t drawn = 0;
  const auto random_tokens = [&](int64_t count) {
    std::vector<int32_t> ids(count);
    for (int32_t& id : ids) id = static_cast<int32_t>(random_bits(0, drawn++) % spec.vocab_size);
    return ids;
  };
  config.examples_per_update = config.batching().sequences();
  const auto pairs = std::make_shared<PairSplits>();
  const auto prompts = std::make_shared<PromptSplits>();
  for (int64_t i = 0; i < config.batching().sequences(); ++i) {
    const std::vector<int32_t> ids = random_tokens(prompt);
    if (config.objective.draws_replies) {
      (*prompts)[0].push_back({{.prompt = ids, .max_new_tokens = reply}, "", "{}", "[]"});
      plan.data.train.append(ids);
      plan.prompts = prompts;
    } else {
      const ReplyGroup pair{ids, {{random_tokens(reply)}, {random_tokens(reply)}}};
      for (const auto& side : (*pairs)[0].emplace_back(pair.sequences()))
        plan.data.train.append(side->ids);
      plan.pairs = pairs;
    }
  }
  choose_batches(plan, placement().size);
}

BenchResults bench_groups(const Plan& plan, const BenchOptions& options) {
  const ControlScope rewarded(
      {.reward = [drawn = uint64_t{0}](const RewardRequest& request) mutable {
        std::vector<double> rewards(request.replies.size());
        for (double& reward : rewards) reward = unit_float(random_bits(1, drawn++));
        return rewards;
      }});
  check_objective_keys(plan.config);
  const ComputeScope compute(plan.config.runtime);
  Device& device = compute.announced();
  check_memory(plan.config, plan.model.spec, device.info());
  Learner learner(plan.config, plan.model, {device}, objective_of(plan));
  int64_t iter = 0;
  const auto time_update = [&] {
    const Stopwatch watch;
    learner.objective->begin();
    const double reference = watch.seconds();
    learner.enqueue(iter++);
    const StepReport report = learner.trainer->collect();
    device.synchronize();
    std::vector<Metric> figures = report.parts;
    if (plan.pairs) figures.push_back({"reference_seconds", reference});
    const double whole = watch.seconds();
    double rest = whole;
    for (const Metric& part : figures) rest -= part.value;
    figures.insert(figures.begin(), {"update_seconds", whole});
    figures.push_back({"train_seconds", rest});
    figures.push_back({"tokens_per_s", static_cast<double>(report.tokens) / whole});
    std::ranges::copy_if(report.metrics, std::back_inserter(figures),
                         [](const Metric& metric) { return metric.name == "logprob_gap"; });
    return figures;
  };
  time_update();  // It tunes a GPU's products.
  std::vector<std::vector<Metric>> rounds(options.rounds);
  std::ranges::generate(rounds, time_update);
  std::ranges::sort(rounds, {}, [](const std::vector<Metric>& round) { return round[0].value; });
  BenchResults results;
  for (const auto& [name, value] : rounds[rounds.size() / 2])
    results.figures.emplace_back(name, value);
  results.figures.emplace_back("peak_gib", static_cast<double>(device.peak_bytes()) / (1 << 30));
  if (!options.profile) return results;
  const Profile profile(device);
  time_update();
  results.profile = profile.rows();
  return results;
}

}  // namespace backspool
