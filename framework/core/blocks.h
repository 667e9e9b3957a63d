// The block formats. A row of a matrix is a run of blocks, each of which holds kBlockWidth weights
// as small numbers and one scale: weight i is scale * level(i). The first two are GGUF's, byte for
// byte.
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

/// A float of 4 bits: a sign, two bits of exponent and one of fraction.
BACKSPOOL_PORTABLE constexpr float from_e2m1(unsigned bits) {
  const float size = static_cast<float>(0xc8643210U >> (bits & 7) * 4 & 15) / 2;
  return (bits & 8) != 0 ? -size : size;
}

/// DType::mxfp4. Files have a byte for the scale. Here it has two, so that the layout is q4_0's.
struct BlockMx {
  uint16_t scale;                    ///< A bfloat16's bits. It is a power of two.
  uint8_t nibbles[kBlockWidth / 2];  ///< In the same order as there.

  BACKSPOOL_PORTABLE float level(int i) const {
    return from_e2m1(i < kBlockWidth / 2 ? nibbles[i] : nibbles[i - kBlockWidth / 2] >> 4);
  }
};

static_assert(sizeof(BlockMx) == bytes_of(DType::mxfp4, kBlockWidth));
static_assert(sizeof(BlockQ8) == bytes_of(DType::q8_0, kBlockWidth));
static_assert(sizeof(BlockQ4) == bytes_of(DType::q4_0, kBlockWidth));

}  // namespace backspool
