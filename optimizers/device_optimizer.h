#pragma once

#include <vector>

#include "framework/engine/feeder.h"
#include "framework/engine/optimizer.h"
#include "optimizers/spans.h"

namespace backspool {

/// What PyTorch calls the arrays of a rule's state.
std::vector<std::string> state_names(UpdateRule rule);

/// Keeps its state beside the weights, and updates each span with one kernel.
class DeviceOptimizer final : public Optimizer {
 public:
  /// It starts from the store's weights, and updates those in `ranges`, by default all.
  DeviceOptimizer(ParameterStore& store, const OptimizerSettings& settings,
                  const std::optional<GroupRanges>& ranges = {});

  /// All of an update, for a training loop of your own: it finds the norm and counts the steps.
  void step(double learning_rate);

  void update(const UpdateScalars& scalars, const Tensor& squared_norm) override;
  TensorArray& weights() override { return weights_; }
  void publish() override;
  std::map<std::string, WeightArray*> state() override;

 private:
  void take_weights();
  /// This optimizer's part of a buffer that is laid out like a group.
  Tensor own(int group, const Tensor& flat) const;

  ParameterStore& store_;
  OptimizerSettings settings_;
  TensorArray weights_;
  std::vector<Span> spans_;
  std::vector<SpanArray> state_;
  Feeder scalars_;
  int64_t steps_ = 0, initializations_ = 0;
};

}  // namespace backspool
