#include "cli/training/learner.h"

#include <fmt/ranges.h>

#include "framework/backends/dry_run.h"
#include "framework/core/console.h"
#include "framework/core/error.h"
#include "framework/engine/weights.h"
#include "models/decoder.h"
#include "optimizers/device_optimizer.h"

namespace backspool::cli {

Learner::Learner(const TrainConfig& config, const DecoderSpec& spec, Device& device,
                 const TokenStream& data, const fs::path& weights)
    : batching(config.batching()),
      schedule(config.schedule()),
      settings(config.update),
      model(make_decoder(spec)) {
  ParameterStore& store = model->store();
  store.allocate(device,
                 Precision::choose(device.info(), config.runtime.arithmetic(device.info(), true)),
                 ParameterStore::Use::training);
  optimizer = std::make_unique<DeviceOptimizer>(store, settings);
  if (weights.empty()) {
    store.initialize(batching.seed);
  } else {
    load_tensors(*model, SafetensorsReader(weights, "model"), optimizer->weights());
    optimizer->publish();
  }
  trainer = std::make_unique<Trainer>(*model, *optimizer, data, batching);
}

void Learner::enqueue(int64_t iter) {
  trainer->enqueue(iter, settings.scalars(iter, schedule.rate_at(iter)));
}

double Learner::utilization(double step_seconds) const {
  const DeviceInfo& info = model->store().device().info();
  const double peak = model->store().precision().activations == DType::float32
                          ? info.peak_float32_flops
                          : info.peak_bfloat16_flops;
  const double flops =
      model->training_flops_per_token(batching.length) * static_cast<double>(batching.tokens());
  return peak > 0 ? flops / step_seconds / peak : 0;
}

int64_t training_bytes(const TrainConfig& config, const DecoderSpec& spec,
                       const DeviceInfo& device) {
  DryRun stand_in(device);
  TrainConfig one_batch = config;
  one_batch.gradient_accumulation_steps = 1;
  TokenStream data;
  data.append(std::vector<int32_t>(config.shape.block_size + 1));
  Learner(one_batch, spec, stand_in, data).enqueue(0);
  return stand_in.peak_bytes();
}

void check_memory(const TrainConfig& config, const DecoderSpec& spec, const DeviceInfo& device) {
  // The rest is for the driver or the system, and for gaps between tensors.
  const int64_t room = device.memory_bytes / 100 * 96;
  const auto fits = [&](const TrainConfig& c) { return training_bytes(c, spec, device) <= room; };
  if (fits(config)) return;
  std::vector<std::string> cures;
  TrainConfig recomputed = config;
  recomputed.recompute = true;
  if (fits(recomputed)) cures.emplace_back("recompute: true");
  for (TrainConfig smaller : {config, recomputed}) {
    const int64_t sequences = config.batching().sequences();
    do {
      smaller.batch_size /= 2;
      while (smaller.batch_size > 0 && sequences % smaller.batch_size != 0) --smaller.batch_size;
    } while (smaller.batch_size > 0 && !fits(smaller));
    if (smaller.batch_size == 0) continue;
    cures.push_back(
        fmt::format("batch_size: {} with gradient_accumulation_steps: {}{}", smaller.batch_size,
                    sequences / smaller.batch_size,
                    smaller.recompute != config.recompute ? " and recompute: true" : ""));
    break;
  }
  throw OutOfMemory(fmt::format(
      "the run needs {} of memory, and {} has room for {}; {}",
      format_bytes(training_bytes(config, spec, device)), device.id, format_bytes(room),
      cures.empty() ? "no batch_size, recompute or offload makes it fit, so choose a smaller model"
                    : fmt::format("it fits with {}", fmt::join(cures, ", or with "))));
}

}  // namespace backspool::cli
