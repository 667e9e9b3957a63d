// What the ops share: checks of their inputs, and the launches that many of them make.
#pragma once

#include <initializer_list>
#include <string_view>

#include "framework/autograd/recompute.h"
#include "framework/autograd/tape.h"
#include "framework/backends/backend.h"
#include "framework/core/error.h"
#include "framework/ops/ops.h"

namespace backspool::ops {

/// Checks that `x` is present and of a type that its device computes in, and that those of
/// `others` that are present are on that device.
void check_input(std::string_view op, const Tensor& x, std::initializer_list<Tensor> others = {});
/// Checks an optional tensor that has the type of `x`.
void check_like(std::string_view op, std::string_view what, const Tensor& tensor, const Tensor& x,
                const Shape& shape);
/// Checks that `weight` is a matrix that can multiply `x`, as [outputs, inputs].
void check_weight(std::string_view op, const Tensor& x, const Tensor& weight);
void check_ids(std::string_view op, const Tensor& ids, int64_t count);

Dropout dropout_of(std::string_view op, const DropoutSite& site, const Tensor& x);

/// Records `backward(dy)` for an op with one output. It runs only if a gradient reaches `output`.
template <class Backward>
void on_gradient(Tensor& output, Backward backward) {
  on_backward([dy = track(output), backward = std::move(backward)]() mutable {
    if (Tensor gradient = dy.take()) backward(std::move(gradient));
  });
}

/// scale * function(a, b), in new memory.
Tensor map(kernel::Map::Function function, const Tensor& a, const Tensor& b = {}, float scale = 1);

kernel::Groups groups_of(const RowGroups& groups);
/// The kernel for y = x weight^T + bias.
kernel::Matmul project(const Tensor& x, const Matrix& weight, const Tensor& bias, const Tensor& y);
/// The kernel for dx (+)= dy weight.
kernel::Matmul input_gradient(Target dx, const Tensor& dy, const Matrix& weight);

/// Where one op's products, of activations of type `dtype`, put their part of a matrix's gradient.
/// That is the gradient itself, unless it is bfloat16 and they cannot write that type or would add
/// to it: rounding to nearest would lose the small terms of a long sum. They then fill a temporary,
/// which is added with stochastic rounding.
class MatrixGradient {
 public:
  MatrixGradient(const Tensor& weight, DType dtype);

  /// For each product in turn. Absent if the matrix has no gradient.
  Target next();
  /// Call once they are launched.
  void finish() const;

 private:
  Target gradient_, next_;
  Tensor temporary_;
};

/// The gradient of `weight`, if it has one, += dy^T x.
void add_weight_gradient(const Matrix& weight, const Tensor& dy, const Tensor& x);
/// grad += the sum of `dy`'s runs of `columns` elements.
void add_column_sums(const Grad& grad, const Tensor& dy, int64_t columns,
                     const RowGroups& groups = {});

}  // namespace backspool::ops
