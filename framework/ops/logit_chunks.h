// What the ops on a head share: its logits, a chunk of rows at a time.
#pragma once

#include <functional>

#include "framework/ops/support.h"

namespace backspool::ops {

/// The most rows of a head's logits that may exist at a time, as `dtype`.
int64_t most_logit_rows(const Head& head, DType dtype);

/// Some rows of a head's input, with their targets.
struct HeadInput {
  /// Checks that they fit.
  HeadInput(std::string_view op, Tensor x, const Head& head, const Tensor& targets, int64_t chunk);

  Tensor x;
  const Head& head;
  const Tensor& targets;
  int64_t chunk;  ///< Rows at a time.
};

/// logits = x weight^T, under the head's cap.
void find_logits(const Tensor& x, const Head& head, const Tensor& logits);

/// Each row's loss and likeliest class, from float32 logits.
TokenScores score_chunks(const HeadInput& input);

/// A loss of each row's logits. By default it is cross-entropy.
struct RowLoss {
  bool is_tracked = false;  ///< Whether the input and the head get its gradient,
  kernel::Scale scale;      ///< times this,
  Tensor weights;           ///< and times each row's number here, if there are any.
  /// Launches another kernel in place of this one, for the rows from `first` on.
  std::function<void(int64_t first, const kernel::CrossEntropy&)> instead;
};

/// Returns each row's loss. The input's gradient takes over its memory, if nothing shares that.
Tensor backpropagate_chunks(const HeadInput& input, const RowLoss& loss);

/// `scale` times the sum of `losses`, as a float32 scalar.
Tensor total_of(const Tensor& losses, kernel::Scale scale);
/// For a loss whose gradients are already in place: backward then checks that it starts there.
void record_as_root(std::string_view op, Tensor& loss);

}  // namespace backspool::ops
