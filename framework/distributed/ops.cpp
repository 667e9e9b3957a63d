#include "framework/distributed/ops.h"

#include "framework/ops/support.h"

namespace backspool {

Tensor fan_out(const Tensor& x, const Group& group) {
  if (group.size() == 1 || !needs_grad(x)) return x;
  Tensor y = x.view(0, x.shape());
  ops::on_gradient(y, [dx = Grad(x), group](Tensor dy) { dx.add(sum_over(std::move(dy), group)); });
  y.grad_slot->remake = x.grad_slot->remake;
  return y;
}

Tensor sum_over(Tensor part, const Group& group) {
  if (group.size() == 1) return part;
  Tensor sum = part.is_unique() ? part : part.clone();
  sum.grad_slot = std::move(part.grad_slot);
  group.sum(sum);
  return sum;
}

}  // namespace backspool
