#include "runs/training/memory.h"

#include <fmt/ranges.h>

#include "framework/backends/devices.h"
#include "framework/backends/dry_run.h"
#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/distributed/world.h"
#include "runs/training/learner.h"

namespace backspool {
namespace {

struct Need {
  int64_t device = 0, host = 0;
};

Need need_of(TrainConfig config, const DecoderSpec& spec, const DeviceInfo& device, int ranks,
             int rank) {
  DryRun stand_in(device);
  // More batches than these need no more memory.
  config.gradient_accumulation_steps =
      std::min<int64_t>(config.gradient_accumulation_steps, 4 * ranks - 3);
  if (config.examples_per_update) {
    config.examples_per_update =
        std::min(*config.examples_per_update, config.batch_size * (4 * ranks - 3) * ranks);
  }
  TokenStream data;
  data.append(std::vector<int32_t>(config.shape.block_size + 1));
  Learner learner(config, ModelSource(spec), {stand_in, Group::imagined(ranks, rank), true},
                  std::make_shared<Windows>(data, config.shape.block_size, 0));
  learner.enqueue(0);
  Need need{stand_in.peak_bytes()};
  if (config.offload != "none") {
    const ParameterStore& store = learner.model->store();
    const int64_t weights = (store.groups()[0].count + store.groups()[1].count) /
                            (config.shard_optimizer ? store.mesh().data.size() : 1);
    (device.is_gpu ? need.host : need.device) +=
        OffloadOptimizer::host_bytes(weights, config.update.rule, config.offload_settings());
  }
  return need;
}

/// The rest is for the driver or the system, and for gaps between tensors.
int64_t room_on(const DeviceInfo& device) {
  return device.memory_bytes / 100 * 96 / (device.is_gpu ? 1 : placement().local_size);
}

bool has_room(const Need& bytes, const DeviceInfo& device) {
  return bytes.device <= room_on(device) && bytes.host <= room_on(open_device("cpu").info());
}

/// The largest smaller batch that `fits` and keeps the update's size; 0 if there is none.
int64_t smaller_batch(TrainConfig config, const std::function<bool(const TrainConfig&)>& fits) {
  const int64_t sequences = config.batching().sequences();
  while ((config.batch_size /= 2) > 0) {
    while (!config.examples_per_update && sequences % config.batch_size != 0) --config.batch_size;
    config.gradient_accumulation_steps = sequences / config.batch_size;
    if (fits(config)) break;
  }
  return config.batch_size;
}

/// The changes of keys with which it fits, for the fastest place of the optimizer that has any.
std::vector<std::string> cures_for(const TrainConfig& config,
                                   const std::function<bool(const TrainConfig&)>& fits) {
  std::vector<std::string> cures;
  for (const std::string& offload : {config.offload, std::string("host"), std::string("nvme")}) {
    if (!cures.empty() || (config.update.uses_muon && offload != "none")) break;
    for (const std::string& recompute : {config.recompute, std::string("true")}) {
      TrainConfig changed = config;
      changed.offload = offload, changed.recompute = recompute;
      std::vector<std::string> changes;
      if (offload != config.offload) changes.push_back("offload: " + offload);
      if (recompute != config.recompute) changes.emplace_back("recompute: true");
      if (!fits(changed)) {
        const int64_t batch = smaller_batch(changed, fits);
        if (batch == 0) continue;
        changes.push_back(fmt::format("batch_size: {}", batch));
        if (!config.examples_per_update) {
          changes.push_back(fmt::format("gradient_accumulation_steps: {}",
                                        config.batching().sequences() / batch));
        }
      }
      cures.push_back(fmt::to_string(fmt::join(changes, " and ")));
      if (recompute == "true") break;
    }
  }
  return cures;
}

}  // namespace

int64_t training_bytes(const TrainConfig& config, const DecoderSpec& spec, const DeviceInfo& device,
                       int ranks, int rank) {
  return need_of(config, spec, device, ranks, rank).device;
}

void fit_to_memory(Plan& plan, int ranks) {
  TrainConfig& config = plan.config;
  const bool chooses_batch = plan.chosen.contains("batch_size");
  const bool chooses_recompute = config.recompute == "auto";
  if (!chooses_batch && !chooses_recompute) return;
  const DeviceInfo& device = config.runtime.find().info();
  const auto fits = [&](const TrainConfig& c) {
    // Each rank answers for itself, unless they are imagined.
    const bool are_real = ranks == placement().size;
    double misfits = 0;
    for (int rank = 0; rank < ranks && misfits == 0; ++rank) {
      if (are_real && rank != placement().rank) continue;
      if (!has_room(need_of(c, plan.model.spec, device, ranks, rank), device)) misfits = 1;
    }
    if (are_real) Group::world().sum_on_host({&misfits, 1});
    return misfits == 0;
  };
  // A smaller batch costs less time than running each block twice.
  const auto try_with = [&](TrainConfig trial, const std::string& recompute) {
    trial.recompute = recompute;
    if (!fits(trial)) trial.batch_size = chooses_batch ? smaller_batch(trial, fits) : 0;
    if (trial.batch_size == 0) return false;
    config.batch_size = trial.batch_size;
    config.recompute = recompute;
    return true;
  };
  if (chooses_recompute) config.recompute = "false";
  const bool has_fitted =
      try_with(config, config.recompute) || (chooses_recompute && try_with(config, "true"));
  if (!has_fitted && chooses_batch) config.batch_size = 1;
  if (chooses_recompute && (chooses_batch || config.recompute == "true"))
    plan.chosen.emplace("recompute");
}

void check_memory(const TrainConfig& config, const DecoderSpec& spec, const DeviceInfo& device) {
  const DeviceInfo& host = open_device("cpu").info();
  const auto need = [&](const TrainConfig& c) {
    return need_of(c, spec, device, placement().size, placement().rank);
  };
  const auto fits = [&](const TrainConfig& c) { return has_room(need(c), device); };
  if (fits(config)) return;

  std::vector<std::string> cures = cures_for(config, fits);
  if (config.starts_from_model() && config.lora_rank == 0) {
    TrainConfig adapted = config;
    adapted.lora_rank = 16;
    if (const auto keys = cures_for(adapted, fits); !keys.empty())
      cures.push_back(keys[0].empty() ? "lora_rank: 16" : "lora_rank: 16 and " + keys[0]);
  }
  const Need bytes = need(config);
  const bool is_device = bytes.device > room_on(device);
  throw OutOfMemory(fmt::format(
      "the run needs {} of memory, and {} has room for {}; {}",
      format_bytes(is_device ? bytes.device : bytes.host), is_device ? device.id : "the host",
      format_bytes(room_on(is_device ? device : host)),
      cures.empty() ? "no batch_size, recompute or offload makes it fit, so lower block_size, or "
                      "choose a smaller model or more ranks"
                    : fmt::format("it fits with {}", fmt::join(cures, ", or with "))));
}

}  // namespace backspool
