#include "runs/measuring/describe.h"

#include "framework/backends/devices.h"
#include "framework/backends/dry_run.h"
#include "framework/core/reporting.h"
#include "framework/distributed/world.h"
#include "framework/generation/scheduler.h"
#include "models/decoder.h"
#include "offload/fpga/cards.h"
#include "runs/settings/config_file.h"
#include "runs/training/defaults.h"
#include "runs/training/memory.h"
#include "runs/training/plan.h"

namespace backspool {
namespace {

constexpr int64_t kUsualContext = 2048;

int ranks_of(const Runtime& runtime, int64_t asked) {
  const int64_t least = runtime.tensor_parallel.value_or(1) * runtime.pipeline_parallel.value_or(1);
  return static_cast<int>(asked > 1 ? asked : placement().size > 1 ? placement().size : least);
}

Footprint footprint_of(const DecoderSpec& spec, int ranks,
                       const std::function<int64_t(const Group&)>& bytes_of) {
  const auto model = make_decoder(spec);
  Footprint footprint{spec, model->store().count(), model->active_parameters()};
  for (int rank = 0; rank < ranks; ++rank)
    footprint.rank_bytes.push_back(bytes_of(Group::imagined(ranks, rank)));
  return footprint;
}

int64_t sampling_bytes(const DecoderSpec& spec, const DeviceInfo& device, Precision precision,
                       int64_t tokens, const Mesh& mesh) {
  DryRun stand_in(device);
  const auto model = make_decoder(spec, mesh);
  model->store().allocate(stand_in, precision, ParameterStore::Use::inference);
  Scheduler scheduler(*model, {.sequences = 1, .context = tokens});
  scheduler.submit({.prompt = std::vector<int32_t>(tokens), .max_new_tokens = 1});
  while (!scheduler.is_idle()) scheduler.step();
  return stand_in.peak_bytes();
}

int64_t cache_bytes(const DecoderSpec& spec, DType dtype, int64_t tokens) {
  CacheShape shape = make_decoder(spec)->cache_shape();
  shape.dtype = dtype;
  return PageTable::pages_for(shape.windows, tokens) * KvCache::kPageSize * shape.token_bytes() +
         4 * shape.state_floats;
}

Footprint describe_model(const std::string& name, const Settings& overrides, int64_t ranks) {
  TrainConfig config = TrainConfig::from(layered(name, {{"out_dir", {"."}}}, overrides));
  if (const Setting* other = training_key_in(overrides))
    refuse("{} is a key of training; to size a run, name this model with --init_from", other->key);
  const ModelSource source(name, config.runtime.base_model, ModelPart::config);
  if (config.runtime.weights.empty()) config.runtime.weights = source.trained_weights;
  const DeviceInfo& device = config.runtime.find().info();
  const Precision precision = Precision::choose(device, config.runtime.arithmetic(device, true),
                                                source.spec.stored, config.runtime.weight_type());
  const int64_t tokens = std::min(config.block_size.value_or(kUsualContext), source.spec.context);
  const auto bytes_of = [&](const Group& world) {
    return sampling_bytes(source.spec, device, precision, tokens,
                          config.runtime.inference_mesh(source.spec, world));
  };
  Footprint footprint = footprint_of(source.spec, ranks_of(config.runtime, ranks), bytes_of);
  footprint.cache_bytes = cache_bytes(source.spec, precision.activations, tokens);
  footprint.purpose = fmt::format("to sample {} tokens on {}, with {} weights", tokens, device.id,
                                  name_of(precision.matrices));
  return footprint;
}

Footprint describe_run(const Settings& settings, int64_t ranks) {
  DataLoader loader;
  Plan plan = plan_model(settings, loader, ModelPart::config);
  const TrainConfig& config = plan.config;
  if (plan.chosen.contains("block_size") || plan.chosen.contains("batch_size")) {
    // Those depend on the data, which cannot be measured without a tokenizer.
    if (!config.dataset.empty() &&
        ModelSource(config.init_from, config.runtime.base_model, ModelPart::tokenizer).tokenizer) {
      plan = plan_model(settings, loader, ModelPart::tokenizer);
      load_fitted_data(plan, loader);
    }
  }
  // Those that follow from the length are left to the run.
  std::erase_if(plan.chosen, [](const std::string& key) { return is_chosen_once(key); });
  choose_batches(plan, ranks_of(plan.config.runtime, ranks));
  fit_to_memory(plan, ranks_of(plan.config.runtime, ranks));
  if (const std::string choices = choices_of(plan); !choices.empty()) note("{}", choices);
  const DeviceInfo& device = plan.config.runtime.find().info();
  const auto bytes_of = [&](const Group& world) {
    return training_bytes(plan.config, plan.model.spec, device, world.size(), world.rank());
  };
  Footprint footprint =
      footprint_of(plan.model.spec, ranks_of(plan.config.runtime, ranks), bytes_of);
  footprint.tokens_per_update = plan.tokens_per_update();
  footprint.purpose =
      fmt::format("to train on {}, which has {}", device.id, format_bytes(device.memory_bytes));
  return footprint;
}

}  // namespace

std::vector<BackendStatus> survey_machine() {
  std::vector<BackendStatus> all = survey_backends();
  for (const char* name : {"mpi", "nccl"}) {
    all.push_back({name});
    try {
      open_plugin(name);
    } catch (const Error& error) {
      all.back().why_unavailable = error.what();
    }
  }
  all.push_back({"xrt", {}, offload::why_no_cards()});
  return all;
}

const Setting* training_key_in(const Settings& settings) {
  Runtime runtime;
  Options options;
  runtime.add_options(options);
  const auto found = std::ranges::find_if(settings, [&](const Setting& setting) {
    return setting.key != "block_size" && options.find(setting.key) == nullptr;
  });
  return found != settings.end() ? &*found : nullptr;
}

Footprint describe(const std::string& name, const Settings& overrides, int64_t ranks) {
  fs::path path = expand_home(name);
  if (!is_local(name)) path = find_config(path);
  const bool is_config =
      path.extension() == ".yaml" || path.extension() == ".yml" || path.extension() == ".py";
  if (!name.empty() && !is_config) return describe_model(name, overrides, ranks);
  return describe_run(name.empty() ? layered("run", {}, overrides)
                                   : layered(path, read_config_file(path).settings, overrides),
                      ranks);
}

}  // namespace backspool
