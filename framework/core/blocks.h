// GGUF's block formats, byte for byte. A row of a matrix is a run of blocks, each of which holds
// kBlockWidth weights as small integers and one scale: weight i is scale * level(i).
#pragma once

#include <cstdint>

#include "framework/core/dtype.h"

namespace backspool {

/// DType::q8_0
struct BlockQ8 {
  uint16_t scale;              ///< A float16's bits.
  int8_t levels[kBlockWidth];  ///< From -127 to 127.

  BACKSPOOL_PORTABLE int level(int i) const { return levels[i]; }
};

/// DType::q4_0
struct BlockQ4 {
  uint16_t scale;  ///< A float16's bits. It may be negative.
  /// Byte i has level i plus 8 in its low half, and level i + 16 plus 8 in its high half.
  uint8_t nibbles[kBlockWidth / 2];

  BACKSPOOL_PORTABLE int level(int i) const {
    return (i < kBlockWidth / 2 ? nibbles[i] & 15 : nibbles[i - kBlockWidth / 2] >> 4) - 8;
  }
};

static_assert(sizeof(BlockQ8) == bytes_of(DType::q8_0, kBlockWidth));
static_assert(sizeof(BlockQ4) == bytes_of(DType::q4_0, kBlockWidth));

}  // namespace backspool
