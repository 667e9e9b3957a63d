#include "framework/ops/token_rows.h"

#include "framework/ops/support.h"

namespace backspool {
namespace {

/// D, with no gradient.
Tensor change_of(const TokenRows& rows) {
  return ops::map(kernel::Map::Function::subtract, *rows.values, rows.frozen);
}

}  // namespace

TokenRows::TokenRows(const Tensor& values, const Tensor& table, std::span<const int32_t> ids,
                     Range held)
    : values(&values), held(held) {
  const int64_t count = values.rows();
  std::vector<int32_t> padded(count, static_cast<int32_t>(held.end));  // That id gives zeros.
  std::vector<float> one_hot(table.rows() * count);
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    padded[i] = ids[i];
    one_hot[(ids[i] - held.first) * count + i] = 1;
  }
  const Tensor wanted = Tensor::from_ints(table.device(), {1, count}, padded);
  frozen = embedding(wanted, table, values.dtype(), {}, held).view(0, values.shape());
  selector = Tensor::from_floats(table.device(), {table.rows(), count}, one_hot, values.dtype());
}

Tensor TokenRows::lookup(const Tensor& ids, int64_t padding_id) const {
  const DType dtype = values->dtype();
  const Tensor chosen = embedding(ids, selector, dtype, {}, held);
  if (!held.contains(padding_id)) return matmul(chosen, subtract(*values, frozen));
  const Tensor padding = embedding(ids, selector.view_rows(padding_id - held.first, 1), dtype, {},
                                   {padding_id, padding_id + 1});
  return add(matmul(subtract(chosen, padding), subtract(*values, frozen)),
             matmul(padding, change_of(*this)));
}

void TokenRows::add_to_logits(const Tensor& x, const Tensor& logits) const {
  const Tensor chosen = x.empty_like({x.rows(), values->rows()});
  const Tensor change = change_of(*this);
  launch(x.device(), ops::project(x, change, {}, chosen));
  kernel::Matmul spread = ops::project(chosen, selector, {}, logits);
  spread.c = {logits, true};
  launch(x.device(), spread);
}

Tensor TokenRows::add_gradient(const Tensor& x, const Tensor& dlogits) const {
  Tensor dchosen = x.empty_like({x.rows(), values->rows()});
  launch(x.device(), ops::input_gradient({dchosen}, dlogits, selector));
  ops::add_weight_gradient(*values, dchosen, x);
  return dchosen;
}

void TokenRows::add_input_gradient(const Tensor& dchosen, const Tensor& dx) const {
  launch(dx.device(), ops::input_gradient({dx, true}, dchosen, change_of(*this)));
}

}  // namespace backspool
