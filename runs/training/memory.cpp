#include "runs/training/memory.h"

#include <fmt/ranges.h>

#include "framework/backends/devices.h"
#include "framework/backends/dry_run.h"
#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/distributed/world.h"
#include "models/layout.h"
#include "runs/training/objectives.h"

namespace backspool {
namespace {

struct Need {
  int64_t device = 0, host = 0;
  int64_t gaps = 0;  ///< What the device's arenas take beyond `device`.
  bool is_floor = false;
};

Need need_of(TrainConfig config, const DecoderSpec& spec, const DeviceInfo& device, int ranks,
             int rank) {
  DryRun stand_in(device);
  // More batches than these need no more memory.
  const int64_t batches = std::max(4 * ranks - 3, 2);
  config.gradient_accumulation_steps = std::min(config.gradient_accumulation_steps, batches);
  if (config.examples_per_update) {
    config.examples_per_update =
        std::min(*config.examples_per_update, config.batch_size * batches * ranks);
  }
  Learner learner(config, ModelSource(spec), {stand_in, Group::imagined(ranks, rank), true},
                  stand_in_objective(config, spec, ranks));
  learner.enqueue(0);
  Need need{stand_in.peak_bytes()};
  if (config.eval_interval > 0) learner.objective->estimate(false, config.batch_size * ranks);
  need.gaps = stand_in.reserved_bytes() - need.device;
  if (config.offload != "none") {
    const ParameterStore& store = learner.model->store();
    const int64_t weights = (store.groups()[0].count + store.groups()[1].count) /
                            (config.shard_optimizer ? store.mesh().data.size() : 1);
    (device.is_gpu ? need.host : need.device) += OffloadOptimizer::host_bytes(
        weights, config.update.rule, config.state_type(), config.offload_settings());
  }
  return need;
}

/// Of the pipeline stage that has most.
int64_t layers_of_stage(const TrainConfig& config, const DecoderSpec& spec) {
  const int stages = static_cast<int>(config.runtime.pipeline_parallel.value_or(1));
  int64_t most = 0;
  for (int stage = 0; stage < stages; ++stage)
    most = std::max(most, stage_layers(spec, Group::imagined(stages, stage)).count());
  return most;
}

/// The host really feeds a dry run, which takes minutes and gigabytes for a batch far too large. So
/// if the blocks' inputs alone are more than the device has, they stand for the need.
Need need_or_floor(const TrainConfig& config, const DecoderSpec& spec, const DeviceInfo& device,
                   int ranks, int rank) {
  const double floor = 2.0 * static_cast<double>(config.batch_size * config.batching().length) *
                       static_cast<double>(spec.width * layers_of_stage(config, spec));
  if (config.examples_per_update || floor <= static_cast<double>(device.memory_bytes))
    return need_of(config, spec, device, ranks, rank);
  return {.device = static_cast<int64_t>(std::min(floor, 0x1p62)), .is_floor = true};
}

/// The rest is for the driver or the system, and for gaps between tensors.
int64_t room_on(const DeviceInfo& device) {
  return device.memory_bytes / 100 * 96 / (device.is_gpu ? 1 : placement().local_size);
}

bool has_room(const Need& bytes, const DeviceInfo& device) {
  return bytes.device <= room_on(device) && bytes.host <= room_on(open_device("cpu").info());
}

/// What `recompute: auto` may fill. It would otherwise fill what other programs hold.
int64_t free_room_on(Device& device) {
  const DeviceInfo& info = device.info();
  const int64_t free = device.free_bytes() - info.memory_bytes / 50;
  return std::min(room_on(info), free / (info.is_gpu ? 1 : placement().local_size));
}

/// Whether `accepts` the need of every rank. Each answers for itself, unless they are imagined.
bool holds_for_all(const TrainConfig& config, const DecoderSpec& spec, int ranks,
                   const std::function<bool(const Need&)>& accepts) {
  const DeviceInfo& device = config.runtime.find().info();
  const bool are_real = ranks == placement().size;
  double misfits = 0;
  for (int rank = 0; rank < ranks && misfits == 0; ++rank) {
    if (are_real && rank != placement().rank) continue;
    if (!accepts(need_or_floor(config, spec, device, ranks, rank))) misfits = 1;
  }
  if (are_real) Group::world().sum_on_host({&misfits, 1});
  return misfits == 0;
}

/// The least that leaves all ranks room, gaps included; everything if nothing does.
Recompute least_recompute(TrainConfig config, const DecoderSpec& spec, int ranks) {
  Device& device = config.runtime.find();
  const auto fits = [&](Recompute recompute) {
    config.fitted_recompute = recompute;
    return holds_for_all(config, spec, ranks, [&](const Need& bytes) {
      return bytes.device + bytes.gaps <= free_room_on(device);
    });
  };
  if (fits({})) return {};
  const auto turn = device.take_turn();
  device.trim();  // What earlier work in this process has left is free too.
  const int64_t layers = layers_of_stage(config, spec);
  int64_t least = 0, most = Recompute::last_notch(layers);
  while (least < most) {
    const int64_t middle = (least + most) / 2;
    if (fits(Recompute::at(middle, layers))) {
      most = middle;
    } else {
      least = middle + 1;
    }
  }
  return most < Recompute::last_notch(layers) ? Recompute::at(most, layers)
                                              : Recompute::everything();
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
    for (const std::string& recompute : {config.recompute, std::string("auto")}) {
      TrainConfig changed = config;
      changed.offload = offload;
      changed.recompute = recompute;
      changed.fitted_recompute = Recompute::everything();
      std::vector<std::string> changes;
      if (offload != config.offload) changes.push_back("offload: " + offload);
      if (recompute != config.recompute) changes.emplace_back("recompute: auto");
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
      if (recompute != "false") break;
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
  const DecoderSpec& spec = plan.model.spec;
  const bool chooses_batch = plan.chosen.contains("batch_size");
  if (chooses_batch) {
    const auto fits = [&](const TrainConfig& c) {
      return holds_for_all(c, spec, ranks, [&](const Need& bytes) {
        return has_room(bytes, c.runtime.find().info());
      });
    };
    // A smaller batch costs more time than making norms again, and less than repeating products.
    config.fitted_recompute = {.norms = spec.depth()};
    if (!fits(config)) config.batch_size = std::max<int64_t>(smaller_batch(config, fits), 1);
  }
  if (config.recompute != "auto") return;
  config.fitted_recompute = least_recompute(config, spec, ranks);
  if (chooses_batch || config.fitted_recompute) plan.chosen.emplace("recompute");
}

void check_memory(const TrainConfig& config, const DecoderSpec& spec, const DeviceInfo& device) {
  const DeviceInfo& host = open_device("cpu").info();
  const auto need = [&](const TrainConfig& c) {
    return need_or_floor(c, spec, device, placement().size, placement().rank);
  };
  const auto fits = [&](const TrainConfig& c) { return has_room(need(c), device); };
  if (fits(config)) return;

  std::vector<std::string> cures = cures_for(config, fits);
  // These change the result, so they come last.
  const auto add_cure = [&](const TrainConfig& changed, const std::string& change) {
    if (const auto keys = cures_for(changed, fits); !keys.empty())
      cures.push_back(keys[0].empty() ? change : fmt::format("{} and {}", change, keys[0]));
  };
  if (config.lora_rank == 0 && config.state_dtype == "float32" && config.offload != "fpga" &&
      config.grad_keep_fraction == 1) {
    TrainConfig narrow = config;
    narrow.state_dtype = "bfloat16";
    add_cure(narrow, "state_dtype: bfloat16");
  }
  if (config.starts_from_model()) {
    TrainConfig adapted = config;
    std::string change;
    if (config.lora_rank == 0) {
      adapted.lora_rank = 16;
      add_cure(adapted, "lora_rank: 16");
      change = "lora_rank: 16 and ";
    }
    // The finer blocks, if they are enough.
    const size_t others = cures.size();
    for (const char* blocks : {"q8_0", "q4_0"}) {
      if (cures.size() > others || config.weights == "q4_0" || config.runtime.dtype == "float8")
        break;
      adapted.runtime.weights = adapted.weights = blocks;
      if (config.weights != blocks) add_cure(adapted, change + "weights: " + blocks);
    }
  }
  const Need bytes = need(config);
  const bool is_device = bytes.device > room_on(device);
  throw OutOfMemory(fmt::format(
      "the run needs {}{} of memory, and {} has room for {}; {}",
      bytes.is_floor ? "more than " : "", format_bytes(is_device ? bytes.device : bytes.host),
      is_device ? device.id : "the host", format_bytes(room_on(is_device ? device : host)),
      cures.empty() ? "no batch_size, recompute or offload makes it fit, so lower block_size, or "
                      "choose a smaller model or more ranks"
                    : fmt::format("it fits with {}", fmt::join(cures, ", or with "))));
}

}  // namespace backspool
