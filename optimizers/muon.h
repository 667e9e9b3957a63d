#pragma once

#include <vector>

#include "framework/core/replay.h"
#include "optimizers/device_optimizer.h"
#include "optimizers/wrapper.h"

namespace backspool {

/// torch.optim.Muon on each matrix of the blocks, beside an optimizer that takes the other weights.
class MuonOptimizer final : public OptimizerWrapper {
 public:
  static constexpr const char* kStateName = "momentum_buffer";

  /// `settings.uses_muon` is set. This rank updates the weights in `ranges`, which are all of its
  /// own or its data-parallel share.
  MuonOptimizer(ParameterStore& store, const OptimizerSettings& settings,
                const GroupRanges& ranges);

  void update(const UpdateScalars& scalars, const Tensor& squared_norm) override;
  std::map<std::string, WeightArray*> state() override;

 private:
  /// Whole matrices of one shape, each some rows of a parameter.
  struct Stack {
    int64_t rows = 0, columns = 0;
    std::vector<std::pair<const Parameter*, Range>> matrices;
  };

  static std::vector<Stack> stacks_of(const ParameterStore& store,
                                      const OptimizerSettings& settings);
  void update_stack(const Stack& stack);

  OptimizerSettings settings_;
  TensorArray& weights_;
  SpanArray momentum_;
  std::vector<Stack> stacks_;
  Feeder scalars_;
  Tensor squared_norm_;
  Replay update_;
};

}  // namespace backspool
