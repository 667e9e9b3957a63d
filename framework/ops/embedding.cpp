#include "framework/ops/support.h"

namespace backspool {
namespace {

/// Adds each sequence of `dy` to the first rows of `sums`.
void add_over_sequences(const Tensor& dy, const Tensor& sums) {
  const int64_t sequences = dy.shape()[0], count = dy.count() / sequences;
  const bool is_narrow = sums.dtype() != DType::float32;
  const Tensor wide = is_narrow ? Tensor::empty(dy.device(), {count}) : sums;
  launch(dy.device(), kernel::ColumnSum{
                          .x = dy, .out = {wide, !is_narrow}, .rows = sequences, .columns = count});
  if (is_narrow)
    launch(dy.device(), kernel::Accumulate{.terms = wide, .sums = sums, .count = count});
}

}  // namespace

Tensor embedding(const Tensor& ids, const Tensor& table, DType dtype, const Tensor& places,
                 Range held, int64_t padding_id, float scale) {
  require(ids.shape().rank() == 2 && table.shape().rank() == 2,
          "embedding: ids {} and table {} must both be matrices", ids.shape(), table.shape());
  ops::check_ids("embedding", ids, ids.count());
  const int64_t batch = ids.shape()[0];
  const int64_t length = ids.shape()[1];
  const int64_t width = table.columns();
  Tensor y = Tensor::empty(ids.device(), {batch, length, width}, dtype);
  ops::check_input("embedding", y, {table, places});
  ops::check_weight("embedding", y, table);
  if (places) {
    ops::check_weight("embedding", y, places);
    require(places.dtype() == table.dtype() || is_quantized(table.dtype()),
            "embedding: places are {}, and the table {}", name_of(places.dtype()),
            name_of(table.dtype()));
    require(length <= places.rows(), "embedding: {} tokens pass {} places", length, places.rows());
  }
  held.end = std::min(held.end, held.first + table.rows());
  launch(y.device(), kernel::Embedding{.ids = ids.data<int32_t>(),
                                       .table = table,
                                       .positions = places,
                                       .out = y,
                                       .batch = batch,
                                       .length = length,
                                       .width = width,
                                       .table_rows = held.count(),
                                       .first_id = held.first,
                                       .scale = scale});
  if (!needs_grad(table, places)) return y;

  ops::on_gradient(y, [ids, held, padding_id, scale, dtable = Grad(table),
                       dplaces = Grad(places)](const Tensor& dy) {
    if (const Tensor sums = dtable.for_sparse_add()) {
      const int64_t gap = held.contains(padding_id) ? padding_id : held.end;
      for (const Range part : {Range{held.first, gap}, Range{gap + 1, held.end}}) {
        if (part.first >= part.end) continue;
        const Tensor rows = sums.view_rows(part.first - held.first, part.count());
        launch(dy.device(), kernel::EmbeddingBackward{.ids = ids.data<int32_t>(),
                                                      .dy = dy,
                                                      .dtable = rows,
                                                      .rows = dy.rows(),
                                                      .width = dy.columns(),
                                                      .table_rows = part.count(),
                                                      .first_id = part.first,
                                                      .scale = scale});
      }
    }
    if (const Tensor sums = dplaces.for_sparse_add()) add_over_sequences(dy, sums);
  });
  return y;
}

Tensor pick_rows(const Tensor& x, const Tensor& rows) {
  ops::check_input("pick_rows", x, {rows});
  return embedding(rows, x.reshape({x.rows(), x.columns()}), x.dtype());
}

}  // namespace backspool
