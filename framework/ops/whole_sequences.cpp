#include "framework/ops/whole_sequences.h"

#include "framework/ops/support.h"

namespace backspool::ops {
namespace {

/// As `pick_rows`, where the way back is known: each row of `x` went to the place in `back`, and to
/// those at which `repeats` names it. So backward mostly gathers, which is faster than scattering.
Tensor rearranged(const Tensor& x, const Tensor& rows, const Tensor& back,
                  const Tensor& repeats = {}) {
  check_ids("Packing", back, x.rows());
  Tensor y = pick_rows(x.view(0, x.shape()), rows);
  if (!needs_grad(x)) return y;
  on_gradient(y, [back, repeats, dx = Grad(x)](const Tensor& dy) {
    const Tensor sums = pick_rows(dy, back);
    if (repeats) {
      launch(dy.device(), kernel::EmbeddingBackward{.ids = repeats.data<int32_t>(),
                                                    .dy = dy,
                                                    .dtable = sums,
                                                    .rows = dy.rows(),
                                                    .width = dy.columns(),
                                                    .table_rows = sums.rows()});
    }
    dx.add(sums);
  });
  return y;
}

}  // namespace

Tensor to_whole_sequences(const Tensor& x, const Packing& packing) {
  return rearranged(x, packing.unshared.tokens, packing.unshared.places, packing.unshared.repeats);
}

Tensor to_shared_row(const Tensor& x, const Packing& packing) {
  return rearranged(x, packing.unshared.places, packing.unshared.firsts);
}

}  // namespace backspool::ops
