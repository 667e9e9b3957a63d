// One use of a matrix, forward and back. All that `linear` and `mlp` need of it is three products:
//
//   y = x W^T + bias      dx = dy W      dW = dy^T x
//
// Each takes in the matrix's adapter, if it has one. This class has the products for weights of
// floats and of quantised blocks, which the same kernels multiply. float8.cpp has them in FP8.
#pragma once

#include <memory>

#include "framework/ops/adapter.h"

namespace backspool::ops {

/// An activation or a gradient, in the forms in which products read it. Any may be absent.
struct Operand {
  Tensor wide;  ///< In the activations' type.
  /// In FP8, as multiples of the step.
  Tensor rows, transposed, step;
};

/// An MLP's hidden layer, before its activation and after.
struct HiddenLayer {
  Tensor pre;
  Operand act;
};

/// What backward needs of a projection's input.
struct SavedInput {
  Operand get() const { return {wide.get(), narrow.rows, narrow.transposed, narrow.step}; }

  Saved wide;
  Operand narrow;
  Grad grad;
};

class Projection {
 public:
  /// In the arithmetic that the matrix asks for. The bias is optional.
  static std::shared_ptr<Projection> of(const Matrix& weight, const Tensor& bias);

  Projection(Matrix weight, Tensor bias)
      : weight_(std::move(weight)), bias_(std::move(bias)), adapter_(weight_) {}
  virtual ~Projection() = default;

  bool needs_grad() const { return backspool::needs_grad(weight_, bias_) || adapter_.needs_grad(); }

  virtual Operand as_input(const Tensor& x) { return {x}; }
  virtual Operand as_gradient(const Tensor& dy) { return {dy}; }
  /// With `repeats`, it also keeps what it takes to run forward again.
  virtual SavedInput save(const Operand& x, bool repeats) const;

  virtual void forward(const Operand& x, const Tensor& y);
  /// In place of a forward whose result no one reads: backward needs the adapter's part of it.
  void skip_forward(const Operand& x) { adapter_.forward_term(x.wide); }
  void add_bias_gradient(const Tensor& dy) const;
  /// Adds to the gradients of the weights and the adapter, and to `dx`.
  void backward(const Operand& dy, const Operand& x, const Grad& dx);

  // In an MLP, two of the products take the activation with them. The other projection has the
  // same arithmetic.

  enum class Wanted : uint8_t { act, both, pre };
  /// Forward, as the up projection. `act` comes as an input for `down`.
  virtual HiddenLayer forward_into(Projection& down, const Operand& x, Activation activation,
                                   Wanted wanted);
  /// All of backward, as the down projection, and the gradient of the bias of `up`. It returns the
  /// gradient of `hidden.pre`, in that memory. If `hidden.act` is absent, it is made again.
  virtual Operand backward_into(Projection& up, const Operand& dy, const HiddenLayer& hidden,
                                Activation activation);

 protected:
  virtual void add_input_gradient(Target dx, const Operand& dy, const kernel::LowRank& term);
  virtual void add_weight_gradient(const Operand& dy, const Operand& x);

  Matrix weight_;
  Tensor bias_;
  AdapterPass adapter_;
};

std::shared_ptr<Projection> make_float8_projection(const Matrix& weight, const Tensor& bias);

}  // namespace backspool::ops
