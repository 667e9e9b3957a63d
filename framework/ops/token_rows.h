// Rows that stand in for some of a frozen embedding's or head's, as peft's trainable tokens do.
// With S for the one-hot matrix that picks them from the table T, and D = rows - S^T T, the table
// is in effect T + S D. So both uses only add a thin product, whatever the table's own type.
#pragma once

#include <span>

#include "framework/core/range.h"
#include "framework/core/tensor.h"

namespace backspool {

struct TokenRows {
  /// `table` has the `held` ids, among which are all of `ids`. `values` must outlive this.
  TokenRows(const Tensor& values, const Tensor& table, std::span<const int32_t> ids, Range held);

  /// What to add to the table's rows for `ids`, as in `embedding`.
  Tensor lookup(const Tensor& ids, int64_t padding_id) const;
  /// Adds to the logits that the table gave for `x`.
  void add_to_logits(const Tensor& x, const Tensor& logits) const;
  /// Adds to the gradient of the rows. Returns what `add_input_gradient` takes, once `x` has its
  /// gradient from the table.
  Tensor add_gradient(const Tensor& x, const Tensor& dlogits) const;
  void add_input_gradient(const Tensor& dchosen, const Tensor& dx) const;

  const Tensor* values;  ///< [at least as many as there are ids, width]; any others are zeros.
  Tensor frozen;         ///< The rows that they replace.
  Tensor selector;       ///< S: [the table's rows, those of `values`]
  Range held;
};

}  // namespace backspool
