#pragma once

#include <map>
#include <string>

#include "framework/core/update_rules.h"
#include "framework/nn/weight_array.h"

namespace backspool {

/// Turns a store's gradients into new weights. It keeps any master weights and its state
/// wherever it likes.
class Optimizer {
 public:
  virtual ~Optimizer() = default;

  /// A chance to start early: the next update's gradients of the matrices before `end` are
  /// enqueued.
  virtual void take_gradients(int64_t /*end*/) {}
  /// Enqueues one update. `squared_norm` is the gradient's; if it is not finite, nothing changes.
  virtual void update(const UpdateScalars& scalars, const Tensor& squared_norm) = 0;
  /// Waits for any part of an update that is not in the device's queue.
  virtual void finish() {}

  virtual WeightArray& weights() = 0;
  /// Gives the store the weights that were written into `weights`.
  virtual void publish() = 0;
  /// By the names that checkpoints use.
  virtual std::map<std::string, WeightArray*> state() = 0;
};

}  // namespace backspool
