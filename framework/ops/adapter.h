#pragma once

#include "framework/ops/support.h"

namespace backspool::ops {

/// One use of a matrix's adapter, forward and back. Without an adapter, it does nothing. With A
/// for `down` and B for the parts' `up` matrices, set along a diagonal:
///
///   u = scale dropout(x) A^T      y += u B^T
///   dB = dy^T u      du = scale dy B      dA = du^T dropout(x)      dx += dropout(du A)
///
/// Only u, which has as many columns as the rank, is kept for backward.
class AdapterPass {
 public:
  AdapterPass(const Matrix& weight, const Tensor& x);

  /// What stands for a matrix when an op asks whether it needs a gradient.
  static const Tensor& trained(const Matrix& weight) {
    return weight.adapter != nullptr ? *weight.adapter->down : weight;
  }

  /// For the product that makes y.
  kernel::LowRank forward_term() const;
  /// Launches that product, with the term.
  void launch_with(Device& device, const kernel::Matmul& product) const {
    launch(device, forward_term().before(product, [&](const auto& step) { launch(device, step); }));
  }
  /// Adds to dB, and gives the term for the product that makes dx.
  kernel::LowRank backward_term(const Tensor& dy);
  /// These two come after it.
  void add_down_gradient(const Tensor& x) const;
  /// Returns the target for the product that adds the rest.
  Target add_input_gradient(Target dx) const;

 private:
  Tensor dropped(const Tensor& x) const;
  Tensor scaled_product(const Tensor& a, const Tensor& b, bool b_transposed) const;
  /// Calls `body(up, its first element in B)` for each part.
  template <class Body>
  void for_each_part(Body body) const;

  const Adapter* adapter_;
  Tensor dropout_keys_;
  kernel::Drop drop_;
  Tensor up_, u_, du_;
};

/// All the gradients of y = x weight^T.
void add_gradients(const Matrix& weight, AdapterPass& adapter, const Tensor& x, const Tensor& dy);

}  // namespace backspool::ops
