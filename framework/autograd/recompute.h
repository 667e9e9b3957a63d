#pragma once

#include <functional>
#include <vector>

#include "framework/core/tensor.h"

namespace backspool {

/// Returns `forward()`, but keeps none of its activations: backward calls it again. `forward` must
/// capture its inputs by value and give the same result each time.
std::vector<Tensor> recompute(std::function<std::vector<Tensor>()> forward);

/// Lets the ops that read `x` drop it: their backward passes call `remake`, which gives the same
/// numbers again. For what is cheap to make from tensors that are kept anyway.
void remake_in_backward(const Tensor& x, std::function<Tensor()> remake);

/// An input, as an op keeps it for backward: the tensor, or else the way to remake it.
class Saved {
 public:
  Saved() = default;
  explicit Saved(const Tensor& x);

  /// With its gradient's slot.
  Tensor get() const;

 private:
  Tensor kept_;
  std::shared_ptr<GradSlot> slot_;
};

}  // namespace backspool
