#include "framework/ops/support.h"

namespace backspool {
namespace {

Tensor scaled_sum(std::string_view op, const Tensor& x, float factor) {
  ops::check_input(op, x);
  Tensor y = Tensor::empty(x.device(), {});
  launch(x.device(), kernel::Sum{.x = x, .out = {y}, .count = x.count(), .scale = factor});
  if (!needs_grad(x)) return y;
  ops::on_gradient(y, [dx = Grad(x), count = x.count(), factor](const Tensor& dy) {
    const Tensor each = scale(dy, factor);
    launch(dy.device(), kernel::Copy{.from = each,
                                     .to = dx.target(),
                                     .rows = count,
                                     .columns = 1,
                                     .from_stride = 0,
                                     .to_stride = 1});
  });
  return y;
}

}  // namespace

Tensor sum(const Tensor& x) { return scaled_sum("sum", x, 1); }

Tensor mean(const Tensor& x) { return scaled_sum("mean", x, 1 / static_cast<float>(x.count())); }

Tensor softmax(const Tensor& x) {
  ops::check_input("softmax", x);
  Tensor y = x.empty_like();
  launch(x.device(), kernel::Softmax{.x = x, .y = y, .rows = x.rows(), .columns = x.columns()});
  if (!needs_grad(x)) return y;
  ops::on_gradient(y, [y, dx = Grad(x)](const Tensor& dy) {
    const Tensor gradient = y.empty_like();
    launch(y.device(),
           kernel::SoftmaxBackward{
               .y = y, .dy = dy, .dx = gradient, .rows = y.rows(), .columns = y.columns()});
    dx.add(gradient);
  });
  return y;
}

}  // namespace backspool
