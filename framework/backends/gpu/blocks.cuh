// Quantised weights, for any GPU. GGUF's blocks have 34 or 18 bytes, so nothing in them is aligned
// to more than two. A model's matrices are therefore interleaved into bricks, in which a thread's
// levels are whole words. The portable kernels read either layout.
#pragma once

#include "framework/backends/gpu/common.cuh"
#include "framework/core/blocks.h"

namespace backspool::gpu {

using kernel::kMostBlockRows;

/// Calls `body` with a block of a quantised type.
template <class Body>
void with_block_type(DType dtype, Body body) {
  if (dtype == DType::q8_0) return body(BlockQ8{});
  if (dtype == DType::mxfp4) return body(BlockMx{});
  body(BlockQ4{});
}

template <class Block>
BACKSPOOL_DEVICE float block_scale(uint16_t bits) {
  if constexpr (std::is_same_v<Block, BlockMx>) return from_pair(bits, 0);
  return __half2float(__ushort_as_half(bits));
}

constexpr int kBrickRows = 8, kBrickWidth = 2 * kBlockWidth;

/// Two blocks of each of eight rows. An interleaved matrix is a run of strips of eight rows, and a
/// strip is a run of bricks.
template <class Block>
struct alignas(16) Brick {
  static constexpr int kWords = std::is_same_v<Block, BlockQ8> ? 2 : 1;
  /// The same eight columns of both of a row's blocks, each as the words of an Octet.
  using Share = Pack<uint32_t, 2 * kWords>;

  Share shares[kBrickRows][kBlockWidth / 8];
  uint32_t scales[kBrickRows];  ///< Of both blocks.
};
static_assert(sizeof(Brick<BlockQ8>) == 2 * kBrickRows * sizeof(BlockQ8));
static_assert(sizeof(Brick<BlockQ4>) == 2 * kBrickRows * sizeof(BlockQ4));

/// Eight neighbouring weights. In q8_0, byte i is level i plus 128. Otherwise the nibbles take
/// turns between the halves of the word.
template <class Block>
struct Octet {
  static constexpr int kWords = Brick<Block>::kWords;
  uint32_t words[kWords];
  uint16_t scale;

  /// From `column`, a multiple of 8, of a matrix `width` wide.
  BACKSPOOL_DEVICE static Octet at(In matrix, int64_t width, uint64_t row, uint64_t column) {
    Octet octet{};
    const int part = column % kBlockWidth / 8;
    if (matrix.is_interleaved) {
      const auto& brick =
          matrix
              .as<Brick<Block>>()[row / kBrickRows * (width / kBrickWidth) + column / kBrickWidth];
      const int which = column / kBlockWidth % 2;
      for (int i = 0; i < kWords; ++i)
        octet.words[i] = brick.shares[row % kBrickRows][part].words[which * kWords + i];
      octet.scale = brick.scales[row % kBrickRows] >> 16 * which;
      return octet;
    }
    const uint16_t* halves = &matrix.as<Block>()[(row * width + column) / kBlockWidth].scale;
    octet.scale = halves[0];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kWords == 2) {
        octet.words[i / 2] |= (halves[1 + part * 4 + i] ^ 0x8080U) << i % 2 * 16;
      } else {
        const uint32_t bytes = halves[1 + part % 2 * 4 + i] >> part / 2 * 4;
        octet.words[0] |= ((bytes & 0xf) | (bytes & 0xf00) << 8) << 4 * i;
      }
    }
    return octet;
  }

  BACKSPOOL_DEVICE float operator[](int i) const {
    if constexpr (std::is_same_v<Block, BlockMx>)
      return block_scale<Block>(scale) * from_e2m1(words[0] >> (i / 2 * 4 + i % 2 * 16));
    const int level = kWords == 2
                          ? int((i < 4 ? words[0] : words[kWords - 1]) >> i % 4 * 8 & 255) - 128
                          : int(words[0] >> (i / 2 * 4 + i % 2 * 16) & 15) - 8;
    return block_scale<Block>(scale) * level;
  }
};

/// An element of a matrix of any type.
BACKSPOOL_DEVICE float load_weight(In matrix, int64_t width, int64_t row, int64_t column) {
  if (!is_quantized(matrix.dtype)) return load(matrix, row * width + column);
  const int within = column % 8;
  if (matrix.dtype == DType::mxfp4)
    return Octet<BlockMx>::at(matrix, width, row, column - within)[within];
  return matrix.dtype == DType::q8_0
             ? Octet<BlockQ8>::at(matrix, width, row, column - within)[within]
             : Octet<BlockQ4>::at(matrix, width, row, column - within)[within];
}

/// A quantised matrix in the activations' type, for the kernels enqueued while this lives.
class Expanded {
 public:
  Expanded(Gpu& gpu, In matrix, int64_t rows, int64_t width, DType dtype);
  In array() const { return {memory_.data(), dtype_}; }

 private:
  Scratch<char> memory_;
  DType dtype_;
};

/// Any product with quantised weights, as an ordinary one.
void multiply_expanded(Gpu& gpu, const kernel::Matmul& k);
/// The portable forward product with them.
void multiply_blocks(Gpu& gpu, const kernel::Matmul& k);

}  // namespace backspool::gpu
