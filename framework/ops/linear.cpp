#include "framework/ops/projection.h"

namespace backspool {

Tensor linear(const Tensor& x, const Matrix& weight, const Tensor& bias) {
  ops::check_input("linear", x, {weight, bias});
  ops::check_weight("linear", x, weight);
  ops::check_like("linear", "the bias", bias, x, {weight.rows()});
  const auto projection = ops::Projection::of(weight, bias);
  const ops::Operand input = projection->as_input(x);
  Tensor y = x.empty_like(x.shape().with(-1, weight.outputs()));
  projection->forward(input, y);
  if (!needs_grad(x) && !projection->needs_grad()) return y;
  ops::on_gradient(y, [projection, saved = projection->save(input, false)](const Tensor& dy) {
    projection->add_bias_gradient(dy);
    projection->backward(projection->as_gradient(dy), saved.get(), saved.grad);
  });
  return y;
}

Tensor project_logits(const Tensor& x, const Tensor& weight) {
  ops::check_input("project_logits", x, {weight});
  ops::check_weight("project_logits", x, weight);
  Tensor logits = Tensor::empty(x.device(), x.shape().with(-1, weight.rows()));
  launch(x.device(), ops::project(x, weight, {}, logits));
  return logits;
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  ops::check_input("matmul", a, {b});
  require(a.shape().rank() > 0 && b.shape().rank() == 2 && b.count() > 0,
          "matmul: {} cannot be multiplied by {}", a.shape(), b.shape());
  ops::check_like("matmul", "the right side", b, a, {a.columns(), b.columns()});
  Tensor c = a.empty_like(a.shape().with(-1, b.columns()));
  launch(
      a.device(),
      kernel::Matmul{.a = a, .b = b, .c = {c}, .m = a.rows(), .n = b.columns(), .k = a.columns()});
  if (!needs_grad(a, b)) return c;
  ops::on_gradient(c, [a, b](const Tensor& dc) {
    ops::add_weight_gradient(b, a, dc);  // a^T dc
    if (const Grad da{a}) {
      launch(a.device(), kernel::Matmul{.a = dc,
                                        .b = b,
                                        .c = da.target(),
                                        .m = a.rows(),
                                        .n = b.rows(),
                                        .k = b.columns(),
                                        .b_transposed = true});
    }
  });
  return c;
}

}  // namespace backspool
