#include "framework/ops/support.h"

namespace backspool {
namespace {

using Function = kernel::Map::Function;

Tensor combine(std::string_view op, Function function, const Tensor& a, const Tensor& b) {
  ops::check_input(op, a, {b});
  bool fits = b && b.dtype() == a.dtype() && b.shape().rank() <= a.shape().rank();
  for (int axis = 1; fits && axis <= b.shape().rank(); ++axis) {
    fits = a.shape()[-axis] == b.shape()[-axis];
  }
  require(fits, "{}: {} {} does not fit {} {}", op, name_of(b.dtype()), b.shape(),
          name_of(a.dtype()), a.shape());
  return ops::map(function, a, b);
}

/// Adds the gradient of an operand of `count` elements, which may have been repeated.
void add_repeated(const Grad& grad, const Tensor& gradient, int64_t count) {
  if (count == gradient.count()) return grad.add(gradient);
  ops::add_column_sums(grad, gradient, count);
}

/// A function whose derivative follows from its output.
Tensor activate(std::string_view op, Function forward, Function backward, const Tensor& x) {
  ops::check_input(op, x);
  Tensor y = ops::map(forward, x);
  if (!needs_grad(x)) return y;
  ops::on_gradient(
      y, [y, backward, dx = Grad(x)](const Tensor& dy) { dx.add(ops::map(backward, dy, y)); });
  return y;
}

}  // namespace

Tensor add(const Tensor& a, const Tensor& b) {
  Tensor y = combine("add", Function::add, a, b);
  if (!needs_grad(a, b)) return y;
  ops::on_gradient(y, [da = Grad(a), db = Grad(b), count = b.count()](const Tensor& dy) {
    da.add(dy);
    add_repeated(db, dy, count);
  });
  return y;
}

Tensor subtract(const Tensor& a, const Tensor& b) {
  Tensor y = combine("subtract", Function::subtract, a, b);
  if (!needs_grad(a, b)) return y;
  ops::on_gradient(y, [da = Grad(a), db = Grad(b), count = b.count()](const Tensor& dy) {
    da.add(dy);
    if (db) add_repeated(db, ops::map(Function::identity, dy, {}, -1), count);
  });
  return y;
}

Tensor multiply(const Tensor& a, const Tensor& b) {
  Tensor y = combine("multiply", Function::multiply, a, b);
  if (!needs_grad(a, b)) return y;
  ops::on_gradient(y, [a, b, da = Grad(a), db = Grad(b)](const Tensor& dy) {
    if (da) da.add(ops::map(Function::multiply, dy, b));
    if (db) add_repeated(db, ops::map(Function::multiply, dy, a), b.count());
  });
  return y;
}

Tensor scale(const Tensor& x, float factor) {
  ops::check_input("scale", x);
  Tensor y = ops::map(Function::identity, x, {}, factor);
  if (!needs_grad(x)) return y;
  ops::on_gradient(y, [dx = Grad(x), factor](const Tensor& dy) { dx.add(scale(dy, factor)); });
  return y;
}

Tensor sigmoid(const Tensor& x) {
  return activate("sigmoid", Function::sigmoid, Function::sigmoid_backward, x);
}

Tensor sigmoid_gate(const Tensor& x, const Tensor& gates) {
  const Tensor open = sigmoid(gates);
  if (gates.columns() == x.columns()) return multiply(x, open);
  return multiply(x, matmul(open, Tensor::full(x.device(), {1, x.columns()}, 1, x.dtype())));
}

Tensor tanh(const Tensor& x) {
  return activate("tanh", Function::tanh, Function::tanh_backward, x);
}

Tensor relu(const Tensor& x) {
  return activate("relu", Function::relu, Function::relu_backward, x);
}

void cap_logits(const Tensor& logits, float cap) {
  if (cap == 0) return;
  launch(logits.device(), kernel::Map{.function = Function::soft_cap,
                                      .a = logits,
                                      .out = logits,
                                      .count = logits.count(),
                                      .cap = cap});
}

Tensor geglu(const Tensor& gates, const Tensor& values) {
  ops::check_like("geglu", "the values", values, gates, gates.shape());
  Tensor y = combine("geglu", Function::geglu, gates, values);
  if (!needs_grad(gates, values)) return y;
  ops::on_gradient(
      y, [gates, values, dgates = Grad(gates), dvalues = Grad(values)](const Tensor& dy) {
        if (dgates)
          dgates.add(
              ops::map(Function::gelu_backward, ops::map(Function::multiply, dy, values), gates));
        if (dvalues) dvalues.add(ops::map(Function::geglu, gates, dy));
      });
  return y;
}

}  // namespace backspool
