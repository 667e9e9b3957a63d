#pragma once

#include "optimizers/wrapper.h"

namespace backspool {

/// Hands on only the largest share of the whole model's clipped gradient. The rest is kept, and
/// added to the next gradient (error feedback).
class TopKOptimizer final : public OptimizerWrapper {
 public:
  static constexpr const char* kStateName = "error_feedback";

  TopKOptimizer(ParameterStore& store, std::unique_ptr<Optimizer> inner, double keep_fraction);

  void update(const UpdateScalars& scalars, const Tensor& squared_norm) override;
  std::map<std::string, WeightArray*> state() override;

 private:
  /// The least magnitude that is kept.
  float find_threshold() const;

  double kept_;
  TensorArray unsent_;
};

}  // namespace backspool
