// Between floats and blocks, in host memory. Counts are of weights, and multiples of kBlockWidth,
// so rows of a width that suits the blocks may be given one at a time or together.
#pragma once

#include <cstdint>

#include "framework/core/dtype.h"

namespace backspool {

/// Fills `to`, of a block type, from any float type. A q8_0 or q4_0 block's scale is searched for
/// the least squared error, in which large weights count for more. That error is never above plain
/// rounding's. The bytes are the same on every processor. A block with a weight that is not finite
/// gets such a scale.
void quantize(In from, Out to, int64_t count);

/// Fills `to`, of any float type, from blocks. In float32 that is exact.
void dequantize(In from, Out to, int64_t count);

/// The type in which a matrix `width` wide is kept when `wanted` is asked for. Under q4_0, the
/// vocabulary's tables (the embedding and the head) are q8_0. If the width does not suit the blocks
/// it is `stored`, where that has 16 bits, and otherwise bfloat16.
DType weight_type(DType wanted, int64_t width, bool is_table, DType stored);

}  // namespace backspool
