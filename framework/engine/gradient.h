#pragma once

#include <functional>
#include <optional>

#include "framework/engine/gradient_sums.h"
#include "framework/engine/optimizer.h"

namespace backspool {

/// An update's loss and gradient, as they add up over its batches and then over the ranks.
class Gradient {
 public:
  Gradient(ParameterStore& store, Optimizer& optimizer);

  /// `passes` takes some of this rank's batches forward and backward. The two flags say whether
  /// they begin the update, and whether they end it.
  void accumulate(bool is_first, bool is_last, const std::function<void()>& passes);
  /// Adds a float32 scalar to the loss.
  void add_loss(const Tensor& loss) const;
  void add_loss(double loss) const {
    add_loss(Tensor::full(store_.device(), {}, static_cast<float>(loss)));
  }
  /// Call before the update's last backward pass. Each gradient then leaves for the other ranks or
  /// for the optimizer as soon as it is finished.
  void begin_last_backward();

  /// Where a batch adds its part of `kernel::Balance::totals`.
  Tensor balance() const { return totals_.view(2, {2}); }

  /// The loss, the gradient's squared norm, and those two.
  const Tensor& totals() const { return totals_; }

 private:
  void find_totals();

  ParameterStore& store_;
  Optimizer& optimizer_;
  Tensor totals_;
  std::optional<GradientSums> sums_;
};

}  // namespace backspool
