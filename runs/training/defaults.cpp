#include "runs/training/defaults.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "framework/core/reporting.h"
#include "runs/training/length.h"
#include "runs/training/objectives.h"

namespace backspool {
namespace {

constexpr double kWholeRate = 5e-5, kLoraRate = 3e-4;
/// DPO and GRPO only adjust what a model already does, and so take small steps, once over the data.
constexpr double kWholeFeedbackRate = 2e-6, kLoraFeedbackRate = 5e-5;
constexpr int64_t kMostPrompts = 8;
/// Muon's steps are a tenth the size of AdamW's at one rate, in matrices of the usual widths.
constexpr double kMuonFactor = 10;
constexpr int64_t kEpochs = 3, kUpdatesInEpoch = 16, kMostExamples = 32, kEvaluations = 10;
/// With fewer updates between them, a short run would spend most of its time on evaluations.
constexpr int64_t kLeastEvalInterval = 5;
constexpr int64_t kBlockMultiple = 64;
/// The tokens at a time that keep a device busy.
constexpr int64_t kCpuBatch = 1024, kGpuBatch = 16384;

constexpr std::array<std::string_view, 9> kChoosable = {
    "learning_rate", "muon_lr",       "epochs",     "examples_per_update", "block_size",
    "batch_size",    "eval_interval", "eval_iters", "log_interval"};

std::string what_is_recomputed(const Recompute& recompute) {
  const auto& [norms, mlps, blocks] = recompute;
  if (blocks == Recompute::everything().blocks) return "every block";
  if (blocks > 0) return fmt::format("{} and the others' MLPs", format_count(blocks, "block"));
  if (mlps > 0) return fmt::format("the norms and {}", format_count(mlps, "MLP"));
  return norms > 0 ? "the norms of " + format_count(norms, "block") : "nothing";
}

/// Pairs, prompts, conversations, or else sequences of text.
int64_t examples_in(const Plan& plan, bool is_held_out) {
  if (plan.config.objective.takes_groups()) return plan.groups(is_held_out);
  if (const ConversationData* chats = plan.data.conversations.get())
    return std::ssize((is_held_out ? chats->validation : chats->train).examples);
  return (is_held_out ? plan.data.validation : plan.data.train).size() /
         plan.config.shape.block_size;
}

void set_block_size(TrainConfig& config, int64_t tokens) {
  config.block_size = config.shape.block_size = tokens;
}

}  // namespace

std::set<std::string> keys_to_choose(const Settings& settings) {
  std::set<std::string> keys;
  for (const std::string_view key : kChoosable) {
    if (!has_value(settings, key)) keys.emplace(key);
  }
  for (const Setting& setting : settings) {
    if (is_length_key(canonical_key(setting.key)) && has_value(settings, setting.key))
      keys.erase("epochs");
  }
  if (TrainConfig::from(settings).optimizer != "muon") keys.erase("muon_lr");
  // Either of these says that an update is so many rows.
  if (keys.contains("examples_per_update") &&
      (has_value(settings, "batch_size") || has_value(settings, "gradient_accumulation_steps"))) {
    keys.erase("examples_per_update");
    keys.erase("batch_size");
    keys.erase("eval_iters");
  }
  return keys;
}

Settings with_fine_tuning_defaults(Settings settings, bool is_lora,
                                   const ObjectiveSpec& objective) {
  const std::set<std::string> open = keys_to_choose(settings);
  const bool adjusts = objective.name == "dpo" || objective.name == "grpo";
  const double rate = adjusts ? (is_lora ? kLoraFeedbackRate : kWholeFeedbackRate)
                              : (is_lora ? kLoraRate : kWholeRate);
  for (const auto& [key, value] :
       std::map<std::string, double>{{"learning_rate", rate},
                                     {"muon_lr", kMuonFactor * rate},
                                     {"epochs", adjusts ? 1 : kEpochs}}) {
    if (open.contains(key)) settings.push_back({key, {fmt::format("{:g}", value)}});
  }
  return settings;
}

void load_fitted_data(Plan& plan, DataLoader& loader) {
  TrainConfig& config = plan.config;
  const auto load = [&] {
    plan.data = loader.load(config, plan.model.tokenizer, plan.model.spec.vocab_size,
                            plan.resumed ? plan.resumed->data_fingerprint : "");
  };
  const bool takes_groups = config.objective.takes_groups();
  if (!plan.chosen.contains("block_size")) {
    if (!takes_groups) return load();
    load_groups(plan);
    return;
  }
  const int64_t context = std::min(plan.model.spec.context, plan.frozen.spec.context);
  const int64_t for_text = std::min(config.shape.block_size, context);
  set_block_size(config, context);
  if (takes_groups)
    return set_block_size(config, std::min(round_up(load_groups(plan), kBlockMultiple), context));
  load();
  const ConversationData* chats = plan.data.conversations.get();
  if (chats == nullptr) return set_block_size(config, for_text);
  int64_t longest = 1;
  for (const ExampleSplit* split : {&chats->train, &chats->validation}) {
    for (const auto& example : split->examples) {
      const int64_t places = example->size() - 1;
      longest = std::max(longest, example->is_document ? std::min(places, for_text) : places);
    }
  }
  set_block_size(config, std::min(round_up(longest, kBlockMultiple), context));
  load();  // The loader remembers the tokens.
}

void choose_batches(Plan& plan, int ranks) {
  TrainConfig& config = plan.config;
  const int64_t sharers = config.runtime.training_mesh(Group::imagined(ranks, 0)).data.size();
  const int64_t examples = examples_in(plan, false);
  if (plan.chosen.contains("examples_per_update")) {
    const auto even = static_cast<int64_t>(std::bit_floor<uint64_t>(examples / kUpdatesInEpoch));
    const bool has_data = plan.data.train.size() > 0;
    const int64_t most = config.objective.name == "grpo" ? kMostPrompts : kMostExamples;
    config.examples_per_update = std::max(has_data ? std::min(even, most) : most, sharers);
  }
  if (!config.examples_per_update) return;
  if (plan.chosen.contains("eval_iters")) {
    // As much of each split as is held out, or as would be.
    const int64_t held_out = examples_in(plan, true);
    const int64_t wanted = std::max<int64_t>(held_out > 0 ? held_out : examples / 10, 1);
    config.eval_iters = std::min(ceil_div(wanted, *config.examples_per_update), config.eval_iters);
  }
  if (!plan.chosen.contains("batch_size")) return;
  // Packing leaves gaps, and some updates have longer examples than most.
  const int64_t length = config.shape.block_size, tokens = plan.tokens_per_update();
  const int64_t rows = std::min(ceil_div(tokens + tokens / 4, length),
                                *config.examples_per_update * config.objective.group_size());
  const int64_t own = ceil_div(rows, sharers);
  int64_t busy = config.runtime.find().info().is_gpu ? kGpuBatch : kCpuBatch;
  // These rows count a group's prompt for each reply, though it is computed once. A group that was
  // split would compute it again.
  const int64_t group = config.objective.group_size(), groups = ceil_div(own, group);
  if (group > 1) busy += busy / 2;
  const int64_t most = std::max<int64_t>(busy / length / group, 1);
  config.batch_size = group * ceil_div(groups, ceil_div(groups, most));
}

void choose_intervals(Plan& plan, int64_t updates) {
  TrainConfig& config = plan.config;
  const TrainConfig usual;
  if (plan.chosen.contains("log_interval"))
    config.log_interval = std::clamp<int64_t>(updates / 100, 1, usual.log_interval);
  if (!plan.chosen.contains("eval_interval")) return;
  config.eval_interval = std::clamp((updates + kEvaluations / 2) / kEvaluations, kLeastEvalInterval,
                                    usual.eval_interval);
  if (plan.saves_at_evaluations) config.checkpoint_interval = config.eval_interval;
}

std::string choices_of(const Plan& plan) {
  TrainConfig config = plan.config;
  const Options options = config.options();
  std::vector<std::string> choices;
  const auto add = [&](std::string_view key) {
    choices.push_back(fmt::format("{} {}", key, fmt::join(options.at(key).values(), ",")));
  };
  for (const std::string_view key : kChoosable) {
    if (plan.chosen.contains(std::string(key))) add(key);
  }
  if (plan.chosen.contains("recompute"))
    choices.push_back(
        fmt::format("recompute auto ({})", what_is_recomputed(config.fitted_recompute)));
  if (plan.chosen.contains("embedding_lr")) add("embedding_lr");
  return choices.empty() ? "" : fmt::format("chose {}", fmt::join(choices, ", "));
}

bool is_chosen_once(std::string_view key) {
  return key == "eval_interval" || key == "eval_iters" || key == "log_interval";
}

Settings unchosen_keys_of(Settings saved) {
  if (has_value(saved, "examples_per_update") || !TrainConfig::from(saved).starts_from_model())
    return {};
  std::erase_if(saved, [](const Setting& s) {
    return s.key != "max_iters" &&
           (s.key == "epochs" || std::ranges::count(kChoosable, s.key) == 0);
  });
  return saved;
}

}  // namespace backspool
