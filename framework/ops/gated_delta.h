// A gated delta net, from its projection to its gated output. See backends/delta_kernels.h.
#pragma once

#include "framework/ops/ops.h"

namespace backspool {

struct DeltaWeights {
  Tensor taps;                 ///< [shape.taps * channels]
  Tensor log_rate, step_bias;  ///< [value_heads]
  Tensor gain;                 ///< [value_size]
  float eps = 1e-6F;
};

/// One layer's part of the slots of state.
struct LayerStates {
  Tensor first;  ///< float32: that of slot 0.
  int64_t stride = 0;
  SequenceTable sequences;  ///< With slots in place of pages, as `kernel::DeltaRows` says.
};

/// From `x`, [batch, length, shape.width()], to [batch, length, value_width]. With `states` there
/// is no gradient or packing, and the tokens follow those that the slots have taken in.
Tensor gated_delta(const Tensor& x, const DeltaShape& shape, const DeltaWeights& weights,
                   const Packing& packing = {}, const LayerStates* states = nullptr);

}  // namespace backspool
