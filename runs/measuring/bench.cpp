#include "runs/measuring/bench.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "framework/checkpoints/weights.h"
#include "framework/core/reporting.h"
#include "framework/distributed/world.h"
#include "models/adapter_mix.h"
#include "models/decoder.h"
#include "runs/measuring/bench_groups.h"
#include "runs/measuring/constrained_decoding.h"
#include "runs/measuring/timing.h"
#include "runs/settings/config_file.h"
#include "runs/training/defaults.h"
#include "runs/training/memory.h"
#include "runs/training/objectives.h"
#include "runs/training/plan.h"

namespace backspool {
namespace {

const std::map<std::string, std::string>& workloads() {
  static const std::map<std::string, std::string> kAll = {
      {"gpt2-124m", "{bias: true, vocab_size: 50304, batch_size: 32, block_size: 1024}"},
      {"gpt2-124m-cpu", "{bias: true, vocab_size: 50304, batch_size: 4, block_size: 256}"},
      {"llama-1b",
       "{model: llama, n_layer: 16, n_head: 32, n_kv_head: 8, n_embd: 2048, n_hidden: 8192, "
       "vocab_size: 128256, batch_size: 8, block_size: 2048}"},
      {"llama-8b",
       "{model: llama, n_layer: 32, n_head: 32, n_kv_head: 8, n_embd: 4096, n_hidden: 14336, "
       "vocab_size: 128256, tie_embeddings: false, batch_size: 1, block_size: 2048}"},
      {"llama-135m",
       "{model: llama, n_layer: 30, n_head: 9, n_kv_head: 3, n_embd: 576, n_hidden: 1536, "
       "vocab_size: 49152, batch_size: 32, block_size: 1024}"},
      {"sweep",
       "{n_layer: 6, n_head: 8, n_embd: 256, vocab_size: 228, batch_size: 64, block_size: 256}"},
      {"char",
       "{n_layer: 6, n_head: 6, n_embd: 384, vocab_size: 65, batch_size: 64, block_size: 256, "
       "dropout: 0.2}"},
      {"char-cpu",
       "{n_layer: 4, n_head: 4, n_embd: 128, vocab_size: 65, batch_size: 12, block_size: 64}"},
  };
  return kAll;
}

std::vector<int32_t> random_ids(int64_t count, int64_t vocab_size, uint64_t key = 0) {
  std::vector<int32_t> ids(count);
  for (int64_t i = 0; i < count; ++i)
    ids[i] = static_cast<int32_t>(random_bits(key, i) % vocab_size);
  return ids;
}

std::shared_ptr<const BatchSource> random_batches(const Plan& plan) {
  TokenStream data;
  data.append(random_ids(std::max<int64_t>(4 * plan.config.batching().tokens(), 1 << 20),
                         plan.model.spec.vocab_size));
  return std::make_shared<Windows>(data, plan.config.shape.block_size,
                                   random_key(plan.config.seed, "batches"));
}

/// After one round of warm-up.
double median_of(int64_t rounds, const std::function<double()>& measure) {
  measure();
  std::vector<double> values(rounds);
  std::ranges::generate(values, measure);
  std::ranges::sort(values);
  return values[rounds / 2];
}

BenchResults bench_training(const Plan& plan, const BenchOptions& options) {
  if (plan.config.objective.takes_groups()) return bench_groups(plan, options);
  check_objective_keys(plan.config);
  const Stopwatch startup;
  const ComputeScope compute(plan.config.runtime);
  Device& device = compute.announced();
  check_memory(plan.config, plan.model.spec, device.info());
  const int64_t tokens = plan.tokens_per_update();
  Learner learner(plan.config, plan.model, {device},
                  objective_of(plan, plan.config.dataset.empty() ? random_batches(plan) : nullptr));
  int64_t iter = 0;
  const auto seconds_per_step = [&](int64_t steps) {
    return learner.seconds_per_update({std::exchange(iter, iter + steps), iter});
  };
  // On a GPU the first step tunes and the second captures.
  double rough = seconds_per_step(1);
  if (device.info().is_gpu) rough = seconds_per_step(1);
  const double startup_seconds = startup.seconds();
  const int64_t steps = Group::world().from_first(
      static_cast<uint32_t>(std::clamp((device.info().is_gpu ? 1.5 : 0.5) / rough, 1.0, 20.0)));
  const auto before =
      learner.offloaded != nullptr ? learner.offloaded->traffic() : OffloadOptimizer::Traffic();
  const double seconds = median_of(options.rounds, [&] { return seconds_per_step(steps); });
  BenchResults results{{{"tokens_per_s", static_cast<double>(tokens) / seconds},
                        {"step_ms", seconds * 1e3},
                        {"startup_s", startup_seconds},
                        {"peak_gib", static_cast<double>(device.peak_bytes()) / (1 << 30)}}};
  if (!plan.config.objective.is_next_token())
    results.figures.emplace_back("update_seconds", seconds);
  else if (learner.utilization(seconds) > 0)
    results.figures.emplace_back("mfu", learner.utilization(seconds));
  if (learner.offloaded != nullptr) {
    const OffloadOptimizer::Traffic all = learner.offloaded->traffic();
    const auto weights = static_cast<double>(all.weights);
    const auto timed = static_cast<double>(all.weights - before.weights);
    const auto on_gpu = static_cast<double>(all.weights_on_gpu - before.weights_on_gpu);
    results.figures.insert(
        results.figures.end(),
        {{"update_weights_per_s", timed / (all.seconds - before.seconds)},
         {"update_share_on_gpu", on_gpu / timed},
         {"disk_bytes_per_weight", static_cast<double>(all.disk_bytes) / weights},
         {"card_bytes_per_weight", static_cast<double>(all.card_bytes) / weights}});
  }
  if (plan.model.spec.experts() != nullptr) {
    // The speed depends on how evenly the random routers share out the tokens.
    learner.enqueue(iter++);
    for (const Metric& metric : learner.trainer->collect().metrics) {
      if (metric.name == "expert_load") results.figures.emplace_back(metric.name, metric.value);
    }
  }
  if (!options.profile) return results;

  // With a step already queued, a GPU does not wait for the host between the profiled kernels.
  learner.enqueue(iter++);
  if (learner.trainer->is_busy()) learner.trainer->collect();
  const Profile profile(device);
  learner.enqueue(iter++);
  results.profile = profile.rows();
  return results;
}

/// The matrices that decoding reads, if no two sequences choose the same expert.
int64_t bytes_of_a_step(const LanguageModel& model, int64_t sequences) {
  int64_t bytes = 0;
  for (const Parameter& p : model.store().parameters()) {
    const int64_t read = p.groups > 1 ? std::min(p.groups, sequences * model.routers().used) : 1;
    if (p.group == ParameterStore::kMatrices) bytes += p.value.bytes() / p.groups * read;
  }
  return bytes;
}

/// The best of several sums over memory far larger than any cache.
double read_bytes_per_second(const Tensor& weights) {
  Device& device = weights.device();
  const Tensor total = Tensor::empty(device, {});
  double best = 0;
  for (int round = 0; round < 8; ++round) {
    const auto begin = device.record();
    launch(device,
           kernel::Sum{.x = {weights.data()}, .out = {total}, .count = weights.bytes() / 4});
    best = std::max(best,
                    static_cast<double>(weights.bytes()) / device.record()->seconds_since(*begin));
  }
  return best;
}

std::unique_ptr<LanguageModel> random_base(const Plan& plan, Device& device,
                                           int64_t least_context) {
  DecoderSpec spec = plan.model.spec;
  spec.context = std::max(spec.context, least_context);
  auto model = make_decoder(spec, plan.config.runtime.inference_mesh(spec));
  ParameterStore& store = model->store();
  Runtime runtime = plan.config.runtime;
  if (runtime.weights.empty()) runtime.weights = "bfloat16";
  const DType arithmetic = runtime.arithmetic(device.info(), true);
  store.allocate(
      device, Precision::choose(device.info(), arithmetic, DType::bfloat16, runtime.weight_type()),
      ParameterStore::Use::inference);
  initialize_weights(store, plan.config.seed, *weights_of(store));
  store.interleave();
  return model;
}

void fill_adapter(LanguageModel& model) {
  const ParameterStore& base = model.base().store();
  model.allocate(base.device(), base.precision(), ParameterStore::Use::inference);
  // Not as training starts them: a GPU multiplies zeros faster.
  const Tensor& values = model.store().groups()[ParameterStore::kMatrices].values;
  launch(base.device(),
         kernel::FillNormal{.out = values, .count = values.count(), .deviation = 0.02F});
}

std::unique_ptr<LanguageModel> random_model(const Plan& plan, const BenchOptions& options,
                                            Device& device, int64_t least_context) {
  const LoraSpec lora = plan.config.lora();
  if (options.adapters && lora.rank == 0) refuse("adapters needs their rank; set lora_rank");
  auto base = random_base(plan, device, least_context);
  if (!options.adapters) {
    auto model = with_adapters(std::move(base), lora);
    if (model->is_adapted()) fill_adapter(*model);
    return model;
  }
  auto mix = std::make_unique<AdapterMix>(std::move(base));
  mix->add({}, mix->vocab_size());
  for (int64_t i = 0; i < *options.adapters; ++i) fill_adapter(*mix->add(lora, mix->vocab_size()));
  mix->allocate(device, mix->base().store().precision(), ParameterStore::Use::inference);
  return mix;
}

/// No two have the same prompt, so that nothing comes from the cache. They take any adapters in
/// turn.
class RandomRequests {
 public:
  RandomRequests(const Plan& plan, const BenchOptions& options)
      : vocab_size_(plan.model.spec.vocab_size),
        adapters_(options.adapters.value_or(0)),
        sampling_{.temperature = static_cast<float>(plan.config.objective.temperature),
                  .top_k = options.top_k.value_or(200),
                  .top_p = static_cast<float>(options.top_p)} {}

  std::vector<GenerationRequest> next(int64_t count, int64_t prompt, int64_t new_tokens) {
    std::vector<GenerationRequest> requests(count);
    for (GenerationRequest& request : requests) {
      request = {random_ids(prompt, vocab_size_, random_bits(0, ++sampling_.seed)), new_tokens, 1,
                 sampling_};
      if (adapters_ > 0) request.adapter = static_cast<int32_t>(1 + sampling_.seed % adapters_);
    }
    return requests;
  }

 private:
  int64_t vocab_size_, adapters_;
  Sampling sampling_;
};

/// With room for every sequence, and for a page that each may copy.
SchedulerLimits room_for(int64_t sequences, int64_t context) {
  return {sequences, context,
          sequences * round_up(context + KvCache::kPageSize, KvCache::kPageSize)};
}

BenchResults bench_inference(const Plan& plan, const BenchOptions& options) {
  const ComputeScope compute(plan.config.runtime);
  Device& device = compute.announced();
  const bool is_gpu = device.info().is_gpu;
  const int64_t prompt = options.prompt_tokens.value_or(
      std::min<int64_t>(is_gpu ? 1024 : 512, plan.model.spec.context));
  const int64_t context = options.context.value_or(32), samples = options.num_samples,
                new_tokens = options.new_tokens.value_or(is_gpu ? 128 : 16);
  const auto model =
      random_model(plan, options, device, std::max(prompt, context + new_tokens + 2));
  RandomRequests requests(plan, options);
  Scheduler reader(*model, room_for(1, prompt));
  Scheduler writer(*model, room_for(samples, context + new_tokens + 2));
  const auto read = [&] { return time_generation(reader, requests.next(1, prompt, 1)); };
  // The first of several samples is a step ahead, so each gets one token more.
  const auto write = [&] {
    const int64_t count = std::min(options.adapters.value_or(1), samples);
    auto batch = requests.next(count, context, new_tokens + (samples > 1 ? 2 : 1));
    for (int64_t i = 0; i < count; ++i)
      batch[i].samples = Range{0, samples}.share(i, count).count();
    return time_generation(writer, batch);
  };
  const double prefill = median_of(options.rounds, [&] {
    double seconds = 0;
    const int repeats = is_gpu ? 10 : 1;
    for (int i = 0; i < repeats; ++i) seconds += read().first_token_seconds / repeats;
    return seconds;
  });
  const double decode = median_of(options.rounds, [&] { return write().decode_tokens_per_s; });
  const Tensor& matrices = model->base().store().groups()[ParameterStore::kMatrices].values;
  const Tensor large = matrices.bytes() >= 1 << 29 ? matrices : Tensor::full(device, {1 << 28}, 1);
  const double steps_per_s = decode / static_cast<double>(samples);
  BenchResults results{
      {{"prefill_tokens_per_s", static_cast<double>(prompt) / prefill},
       {"decode_tokens_per_s", decode},
       {"decode_gb_per_s",
        static_cast<double>(bytes_of_a_step(model->base(), samples)) * steps_per_s / 1e9},
       {"read_gb_per_s", read_bytes_per_second(large) / 1e9}}};
  if (!options.profile) return results;
  const Profile profile(device);
  read();
  write();
  results.profile = profile.rows();
  return results;
}

BenchResults bench_serving(const Plan& plan, const BenchOptions& options) {
  const ComputeScope compute(plan.config.runtime);
  Device& device = compute.announced();
  const int64_t prompt = options.prompt_tokens.value_or(576);
  const int64_t new_tokens = options.new_tokens.value_or(128);
  const auto model = random_model(plan, options, device, prompt + new_tokens);
  RandomRequests requests(plan, options);
  Scheduler scheduler(*model, room_for(options.clients, prompt + new_tokens));
  if (!options.schemas.empty()) {
    const auto tokenizer = options.schema_tokenizer.empty()
                               ? nullptr
                               : Tokenizer::load(expand_home(options.schema_tokenizer));
    if (!tokenizer || tokenizer->size() > model->vocab_size())
      refuse("--schemas needs a --schema-tokenizer of at most {} tokens", model->vocab_size());
    return {time_constrained_decoding(scheduler, requests.next(options.clients, prompt, new_tokens),
                                      expand_home(options.schemas), tokenizer, model->vocab_size(),
                                      options.rounds)};
  }
  std::vector<GenerationRequest> batch;
  std::vector<GenerationTimes> fresh;
  // The first clients may be done before the last prompt is read. So decoding is timed when the
  // same prompts come again: they are found in the cache, and all start together.
  const double decode = median_of(options.rounds, [&] {
    batch = requests.next(options.clients, prompt, new_tokens);
    fresh.push_back(time_generation(scheduler, batch));
    return time_generation(scheduler, batch).decode_tokens_per_s;
  });
  const auto median = [&](double GenerationTimes::*figure) {
    return median_of(options.rounds,
                     [&, next = size_t{0}]() mutable { return fresh[next++].*figure; });
  };
  BenchResults results{{{"decode_tokens_per_s", decode},
                        {"output_tokens_per_s", median(&GenerationTimes::output_tokens_per_s)},
                        {"first_token_ms", 1e3 * median(&GenerationTimes::first_token_seconds)}}};
  if (!options.profile) return results;
  const Profile profile(device);
  time_generation(scheduler, batch);
  results.profile = profile.rows();
  return results;
}

}  // namespace

void BenchOptions::add_options(Options& options) {
  options.add("profile", &profile, "time each kernel");
  options.add("rounds", &rounds, "the median of this many counts").between(1, 1000);
  const Heading sizes(options, "Sizes");
  options
      .add("prompt_tokens", &prompt_tokens,
           "tokens in a prompt [infer: 1024, on a CPU 512; serve: 576; train: 256]")
      .between(1, 1 << 20);
  options.add("new_tokens", &new_tokens, "tokens to decode [128; infer on a CPU: 16; train: 512]")
      .between(1, 1 << 20);
  const Heading generating(options, "Generating");
  options.add("top_k", &top_k, "infer, serve: as in sample [200]").at_least(0);
  options.add("top_p", &top_p, "infer, serve: as in sample").between(1e-9, 1);
  options
      .add("adapters", &adapters,
           "infer, serve: the sequences share this many adapters of lora_rank")
      .between(1, 1024);
  const Heading inference(options, "Inference");
  options.add("context", &context, "infer: tokens before decoding [32]").between(1, 1 << 20);
  options.add("num_samples", &num_samples, "infer: samples decoded together").between(1, 4096);
  const Heading serving(options, "Serving");
  options.add("clients", &clients, "serve: prompts that come at once").between(1, 4096);
  options.add("schemas", &schemas, "serve: JSON Lines of schemas, to compare decoding under them");
  options.add("schema_tokenizer", &schema_tokenizer, "serve: the tokenizer.json for those");
}

BenchResults bench(const std::string& job, const std::string& name, const Settings& overrides,
                   const BenchOptions& options) {
  const std::map<std::string, decltype(&bench_training)> jobs = {
      {"train", bench_training}, {"infer", bench_inference}, {"serve", bench_serving}};
  if (!jobs.contains(job)) refuse("bench runs train, infer or serve, not {}", excerpt(job));
  const bool is_named = workloads().contains(name);
  if (!is_named && !is_present(expand_home(name) / "config.json")) {
    std::vector<std::string> names;
    for (const auto& workload : workloads()) names.push_back(workload.first);
    refuse("unknown workload {}; choose a folder with a config.json, or one of {}", excerpt(name),
           fmt::join(names, ", "));
  }
  const Settings settings =
      layered("bench",
              is_named ? parse_config(workloads().at(name), name).settings
                       : Settings{{"init_from", {name}}, {"batch_size", {"8"}}},
              overrides);
  DataLoader loader;
  Plan plan = TrainConfig::from(settings).dataset.empty()
                  ? plan_model(settings, loader, ModelPart::config)
                  : plan_run(settings, loader);
  ObjectiveSpec& objective = plan.config.objective;
  if (!has_value(settings, "temperature") && job != "train") objective.temperature = 0.8;
  if (objective.name == "distill" && options.prompt_tokens) objective.draws_replies = true;
  if (job == "train" && objective.takes_groups() && plan.config.dataset.empty()) {
    plan.chosen.clear();
    // A workload's batch is for text. Here it is the one that a run would choose.
    if (!has_value(overrides, "batch_size")) plan.chosen.emplace("batch_size");
    invent_groups(plan, options);
  }
  if (job == "train") fit_to_memory(plan, placement().size);
  // A fine-tune's other choices, such as its rate, mean nothing here.
  std::erase_if(plan.chosen, [](const std::string& key) { return key != "recompute"; });
  if (plan.config.fitted_recompute) note("{}", choices_of(plan));
  BenchResults results = jobs.at(job)(plan, options);
  results.device = plan.config.runtime.find().info().id;
  return results;
}

}  // namespace backspool
