// The runs of a store's weights that an update treats alike.
#pragma once

#include <vector>

#include "framework/nn/weight_array.h"
#include "optimizers/schedule.h"

namespace backspool {

struct Span {
  int group = 0;
  Range elements;
  Treatment treatment;
  uint32_t rounding_key = 0;  ///< Of its first element, if its state is bfloat16.
};

/// Stochastic rounding's key for an element of `p`, by its offset in the group. Within a piece it
/// counts up. Ranks that hold copies of a weight agree on it, so the copies stay equal.
uint32_t rounding_key_of(const Parameter& p, int64_t element);

/// In the store's order, within `ranges`: those that are Muon's, or else all the others.
/// With bfloat16 state, each piece of a parameter is a span, since it has a key of its own.
std::vector<Span> spans_of(const ParameterStore& store, const OptimizerSettings& settings,
                           const GroupRanges& ranges, bool for_muon = false);

/// One array of an optimizer's state, which starts as zeros of the gradients' type and has only
/// those spans.
class SpanArray final : public WeightArray {
 public:
  SpanArray(const ParameterStore& store, const OptimizerSettings& settings,
            const GroupRanges& ranges, bool for_muon = false);

  bool covers(const Parameter& p) const override;
  void read(int group, int64_t first, float* to, int64_t count) const override;
  void write(int group, int64_t first, In from, int64_t count) override;
  /// They lie within one span.
  Tensor view(int group, Range elements) const;

 private:
  OptimizerSettings settings_;
  bool for_muon_;
  std::vector<std::pair<Span, Tensor>> parts_;
};

}  // namespace backspool
