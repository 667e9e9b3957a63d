#pragma once

#include <memory>

#include "framework/engine/optimizer.h"

namespace backspool {

/// The base of optimizers that add a step before or after another one.
class OptimizerWrapper : public Optimizer {
 public:
  OptimizerWrapper(ParameterStore& store, std::unique_ptr<Optimizer> inner)
      : store_(store), inner_(std::move(inner)) {}

  void finish() override { inner_->finish(); }
  WeightArray& weights() override { return inner_->weights(); }
  void publish() override { inner_->publish(); }
  std::map<std::string, WeightArray*> state() override { return inner_->state(); }

 protected:
  ParameterStore& store_;
  std::unique_ptr<Optimizer> inner_;
};

}  // namespace backspool
