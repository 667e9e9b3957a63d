// A model with its optimizer and trainer, as `train` and `bench` both run it.
#pragma once

#include <memory>
#include "framework/checkpoints/other_parts.h"

#include "framework/engine/trainer.h"
#include "runs/loading/model_source.h"
#include "runs/training/config.h"

namespace backspool {

struct Site {
  Device& device;
  Group world = Group::world();
  bool is_dry = false;  ///< Only the device's memory matters, so nothing is offloaded or drawn.
};

/// With the config's adapters, if it has any. It is not yet allocated.
std::unique_ptr<LanguageModel> make_trained_model(const TrainConfig& config,
                                                  const ModelSource& source, const Mesh& mesh = {});

/// Allocates and fills a model's base for inference. If `source` has not opened its weights, they
/// are random.
void load_frozen_base(LanguageModel& model, const ModelSource& source, const Site& site,
                      DType arithmetic, std::optional<DType> weights);

using ObjectiveMaker = std::function<std::unique_ptr<Objective>(const LanguageModel&, const Site&)>;

struct Learner {
  /// Weights that `source` has not opened start as random ones.
  Learner(const TrainConfig& config, const ModelSource& source, const Site& site,
          const ObjectiveMaker& make_objective);

  /// Enqueues update number `iter`.
  void enqueue(int64_t iter);
  /// Makes those updates, and waits for them.
  double seconds_per_update(Range iters);
  /// Writes the model in `dtype`; or without one, the model and the optimizer's state as training
  /// holds them, for a resume. All ranks call it together.
  void save(const fs::path& folder, std::optional<DType> dtype) const;
  /// Of the file with that part of the optimizer's state.
  static std::string stem_of(const std::string& state) { return "optimizer_" + state; }
  /// The share of the device's peak that a step of this length uses; 0 if the peak is unknown.
  double utilization(double step_seconds) const;

  Batching batching;
  Schedule schedule;
  OptimizerSettings settings;
  std::unique_ptr<LanguageModel> model;
  std::unique_ptr<Optimizer> optimizer;
  OffloadOptimizer* offloaded = nullptr;  ///< Within `optimizer`, if it offloads.
  std::unique_ptr<Objective> objective;
  std::unique_ptr<Trainer> trainer;
  OtherParts other_parts;
};

}  // namespace backspool
