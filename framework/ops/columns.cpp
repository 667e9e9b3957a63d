// Ops that cut and join along the last axis.
#include "framework/ops/support.h"

namespace backspool {
namespace {

/// The tensor's elements from `offset` on.
Tensor from_element(const Tensor& x, int64_t offset) {
  return x.view(offset, {x.count() - offset});
}

}  // namespace

Tensor slice(const Tensor& x, int64_t first, int64_t count) {
  ops::check_input("slice", x);
  require(x.shape().rank() > 0 && first >= 0 && count > 0 && first + count <= x.columns(),
          "slice: {} has no {} columns from {} on", x.shape(), count, first);
  Tensor y = x.empty_like(x.shape().with(-1, count));
  launch(x.device(), kernel::Copy{.from = from_element(x, first),
                                  .to = {y},
                                  .rows = x.rows(),
                                  .columns = count,
                                  .from_stride = x.columns(),
                                  .to_stride = count});
  if (!needs_grad(x)) return y;
  ops::on_gradient(y, [dx = Grad(x), first, count, width = x.columns()](const Tensor& dy) {
    const Tensor part = from_element(dx.for_sparse_add(), first);
    launch(dy.device(), kernel::Copy{.from = dy,
                                     .to = {part, true},
                                     .rows = dy.rows(),
                                     .columns = count,
                                     .from_stride = count,
                                     .to_stride = width});
  });
  return y;
}

Tensor concatenate(const std::vector<Tensor>& parts) {
  require(!parts.empty() && parts[0].shape().rank() > 0, "concatenate: there is nothing to join");
  int64_t width = 0;
  bool tracked = false;
  for (const Tensor& part : parts) {
    ops::check_input("concatenate", part, {parts[0]});
    ops::check_like("concatenate", "a part", part, parts[0],
                    parts[0].shape().with(-1, part.columns()));
    width += part.columns();
    tracked = tracked || needs_grad(part);
  }
  Tensor y = parts[0].empty_like(parts[0].shape().with(-1, width));
  std::vector<std::pair<Grad, int64_t>> grads;
  int64_t first = 0;
  for (const Tensor& part : parts) {
    const int64_t count = part.columns();
    launch(y.device(), kernel::Copy{.from = part,
                                    .to = {from_element(y, first)},
                                    .rows = y.rows(),
                                    .columns = count,
                                    .from_stride = count,
                                    .to_stride = width});
    grads.emplace_back(Grad(part), count);
    first += count;
  }
  if (!tracked) return y;
  ops::on_gradient(y, [grads](const Tensor& dy) {
    int64_t offset = 0;
    for (const auto& [grad, count] : grads) {
      if (grad) grad.add(slice(dy, offset, count));
      offset += count;
    }
  });
  return y;
}

}  // namespace backspool
