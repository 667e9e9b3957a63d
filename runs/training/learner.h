// A model with its optimizer and trainer, as `train` and `bench` both run it.
#pragma once

#include <memory>

#include "framework/engine/trainer.h"
#include "models/decoder_spec.h"
#include "runs/training/config.h"

namespace backspool {

struct Site {
  Device& device;
  Group world = Group::world();
  bool is_dry = false;  ///< Only the device's memory matters, so nothing is offloaded or drawn.
};

struct Learner {
  /// The weights start as random ones, or as those in `weights`.
  Learner(const TrainConfig& config, const DecoderSpec& spec, const Site& site,
          std::shared_ptr<const BatchSource> data, const fs::path& weights = {});

  /// Enqueues update number `iter`.
  void enqueue(int64_t iter);
  /// Makes those updates, and waits for them.
  double seconds_per_update(Range iters);
  /// The share of the device's peak that a step of this length uses; 0 if the peak is unknown.
  double utilization(double step_seconds) const;

  Batching batching;
  Schedule schedule;
  OptimizerSettings settings;
  std::unique_ptr<LanguageModel> model;
  std::unique_ptr<Optimizer> optimizer;
  OffloadOptimizer* offloaded = nullptr;  ///< Within `optimizer`, if it offloads.
  std::unique_ptr<Trainer> trainer;
};

}  // namespace backspool
