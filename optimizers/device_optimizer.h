#pragma once

#include <vector>

#include "framework/engine/feeder.h"
#include "framework/engine/optimizer.h"
#include "optimizers/schedule.h"

namespace backspool {

/// What PyTorch calls the arrays of a rule's state.
std::vector<std::string> state_names(UpdateRule rule);

/// Keeps its state beside the weights, and updates each group with one kernel.
class DeviceOptimizer final : public Optimizer {
 public:
  DeviceOptimizer(ParameterStore& store, const OptimizerSettings& settings);

  /// All of an update, for a training loop of your own: it finds the norm and counts the steps.
  void step(double learning_rate);

  void update(const UpdateScalars& scalars, const Tensor& squared_norm) override;
  WeightArray& weights() override { return weights_; }
  void publish() override { store_.publish_master(); }
  std::map<std::string, WeightArray*> state() override;

 private:
  ParameterStore& store_;
  OptimizerSettings settings_;
  TensorArray weights_;
  std::vector<TensorArray> state_;
  Feeder scalars_;
  int64_t steps_ = 0;
};

}  // namespace backspool
