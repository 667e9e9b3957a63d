#include "framework/ops/adapter.h"
#include "framework/ops/float8.h"

namespace backspool {

Tensor linear(const Tensor& x, const Matrix& weight, const Tensor& bias) {
  ops::check_input("linear", x, {weight, bias});
  ops::check_weight("linear", x, weight);
  ops::check_like("linear", "the bias", bias, x, {weight.rows()});
  if (weight.float8 != nullptr) return ops::float8_linear(x, weight, bias);
  Tensor y = x.empty_like(x.shape().with(-1, weight.rows()));
  ops::AdapterPass adapter(weight, x);
  adapter.launch_with(x.device(), ops::project(x, weight, bias, y));
  if (!needs_grad(x, weight, bias, ops::AdapterPass::trained(weight))) return y;
  ops::on_gradient(y,
                   [x = Saved(x), weight, adapter, dbias = Grad(bias)](const Tensor& dy) mutable {
                     ops::add_column_sums(dbias, dy, dy.columns());
                     ops::add_gradients(weight, adapter, x.get(), dy);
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
