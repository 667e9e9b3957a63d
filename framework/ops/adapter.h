#pragma once

#include <deque>
#include <span>

#include "framework/ops/support.h"

namespace backspool {

/// Several adapters of one matrix as one, so that each row of a batch can take its own. It holds a
/// copy of their weights, and is for inference.
class AdapterStack {
 public:
  /// `Matrix::adapter_ids` are indices into `adapters`, where null leaves the matrix as it is.
  explicit AdapterStack(std::span<const Adapter* const> adapters);
  AdapterStack(const AdapterStack&) = delete;
  AdapterStack& operator=(const AdapterStack&) = delete;

  /// Null if all of them were.
  const Adapter* adapter() const { return down_ ? &stacked_ : nullptr; }

 private:
  Tensor down_;
  std::deque<Tensor> ups_;
  Adapter stacked_;
};

namespace ops {

/// One use of a matrix's adapter, forward and back. Without an adapter, it does nothing. With A
/// for `down` and B for the parts' `up` matrices, set along a diagonal:
///
///   u = scale dropout(x) A^T      y += u B^T
///   dB = dy^T u      du = scale dy B      dA = du^T dropout(x)      dx += dropout(du A)
///
/// Only u, which has as many columns as the rank, is kept for backward.
class AdapterPass {
 public:
  explicit AdapterPass(const Matrix& weight);

  explicit operator bool() const { return adapter_ != nullptr; }
  bool needs_grad() const { return adapter_ != nullptr && backspool::needs_grad(*adapter_->down); }

  /// For the product that makes y. Only the first call reads `x`.
  kernel::LowRank forward_term(const Tensor& x);
  /// Adds to dB, and gives the term for the product that makes dx.
  kernel::LowRank backward_term(const Tensor& dy);
  /// This comes after it.
  void add_down_gradient(const Tensor& x) const;

 private:
  kernel::Diagonal up() const;
  void plan_dropout(const Tensor& x);
  Tensor dropped(const Tensor& x) const;

  // With groups, A and B are stacks like the matrix, and each of the above is a grouped product.
  Matrix grouped(const Tensor& stack) const;
  kernel::LowRank grouped_forward_term(const Tensor& x);
  kernel::LowRank grouped_backward_term(const Tensor& dy);

  const Adapter* adapter_;
  RowGroups groups_;
  Tensor ids_, dropout_keys_;
  kernel::Drop drop_;
  Tensor u_, du_;
};

}  // namespace ops
}  // namespace backspool
