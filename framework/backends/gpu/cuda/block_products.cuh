// What the tensor-core products with quantised weights share. They copy bricks into shared memory
// as they are, and turn the levels into bfloat16 on the way to the registers. A block's sum of
// levels times inputs is then multiplied by its scale in float32, so no weight is ever rounded.
//
// The weights are the left operand, in tiles of two strips: one from the matrix's first half, and
// the same one of its second. A thread's two rows, a pair, are then a gate and its value. A sum
// does not care in which order its terms come, so a lane gives one octet of a block, and the same
// of x.
#pragma once

#include "framework/backends/gpu/activation.cuh"
#include "framework/backends/gpu/blocks.cuh"
#include "framework/backends/gpu/cuda/tensor_cores.cuh"

namespace backspool::gpu::blocks {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
/// Levels reach the tensor cores divided by this.
constexpr float kLevelUnit = 64;

/// out = activation(x weights^T + bias).
struct Product {
  const bf16 *x, *bias;
  In weights;
  Target out;
  int rows, weight_rows, depth;
  int pairs;  ///< A multiple of 8. With an odd number of strips, the last tile has one.
  bool is_activated;
  Activation activation;

  static Product of(const kernel::Matmul& k, const Activation* activation) {
    return {.x = k.a.as<bf16>(),
            .bias = k.bias.as<bf16>(),
            .weights = k.b,
            .out = k.c,
            .rows = int(k.m),
            .weight_rows = int(k.n),
            .depth = int(k.k),
            .pairs = int(round_up(k.n / 2, kBrickRows)),
            .is_activated = activation != nullptr,
            .activation = activation != nullptr ? *activation : Activation{}};
  }
  __host__ __device__ int tiles() const { return pairs / kBrickRows; }

  /// Takes a pair's whole sums with a row of x.
  BACKSPOOL_DEVICE void finish(int row, int pair, float2 sums) const {
    if (row >= rows || pair >= pairs) return;
    const bool has_second = pair + pairs < weight_rows;
    float first = kLevelUnit * sums.x, second = kLevelUnit * sums.y;
    if (bias != nullptr) first += float(bias[pair]);
    if (bias != nullptr && has_second) second += float(bias[pair + pairs]);
    if (is_activated && inputs_per_output(activation) == 2) {
      return write(out, int64_t{row} * pairs + pair, activated(activation, first, second));
    }
    const auto put = [&](int column, float y) {
      write(out, int64_t{row} * weight_rows + column,
            is_activated ? activated(activation, y, 1) : y);
    };
    put(pair, first);
    if (has_second) put(pair + pairs, second);
  }
};

/// The rows of a right operand.
constexpr int kInputRows = 8;

/// For up to kInputRows. Returns false if shared memory is too small.
bool try_gemv(Gpu& gpu, const Product& k);

/// kBricks bricks of each of a tile's strips, in shared memory. One warp fills it and uses it.
template <class Block, int kBricks>
struct Span {
  static constexpr int kColumns = kBricks * kBrickWidth;
  Brick<Block> bricks[2][kBricks];

  /// Starts the copies from `column` on. Past the depth come zeros, whose scales are 0. Past the
  /// last strip, it stands in.
  BACKSPOOL_DEVICE void fetch(const Product& k, int tile, int column) {
    constexpr int kBytes = sizeof(bricks[0]), kBrickBytes = sizeof(Brick<Block>);
    const int half = threadIdx.x % kWarp / 16, own = threadIdx.x % 16 * 16;
    const int strip = min(tile + half * k.tiles(), k.weight_rows / kBrickRows - 1);
    const int all = k.depth / kBrickWidth * kBrickBytes,
              first = unsigned(column) / kBrickWidth * kBrickBytes + own;
    const char* from = k.weights.as<char>() + (int64_t{strip} * all + first);
    const uint32_t to = shared_address(bricks[half]) + own;
#pragma unroll
    for (int at = 0; at < kBytes; at += 256) {
      if (at + 256 <= kBytes || at + own < kBytes) cp_async(to + at, from + at, at < all - first);
    }
  }
};

/// A lane's part of one block of each of a tile's rows, as two left operands.
class Levels {
 public:
  /// From the lane's share of a brick of each strip, and its row's scales.
  template <class Block>
  BACKSPOOL_DEVICE Levels(Block /*type*/, const typename Brick<Block>::Share (&shares)[2],
                          const uint32_t (&scales)[2], int which) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto share = shares[r];
      scales_[r] = block_scale<Block>(scales[r] >> 16 * which);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (std::is_same_v<Block, BlockQ8>) {
          const uint32_t bytes = share.words[2 * which + i];
          words_[i][r] = centred(__byte_perm(bytes, 0, 0x4140), 1, 128);
          words_[i][2 + r] = centred(__byte_perm(bytes, 0, 0x4342), 1, 128);
        } else if constexpr (std::is_same_v<Block, BlockMx>) {
          words_[i][r] = from_tiny_floats(share.words[which] >> 8 * i);
          words_[i][2 + r] = from_tiny_floats(share.words[which] >> (8 * i + 4));
        } else {
          const uint32_t nibbles = share.words[which] >> 8 * i;
          words_[i][r] = centred(nibbles & 0x000f000f, 1, 8);
          words_[i][2 + r] = centred(nibbles & 0x00f000f0, 16, 8);
        }
      }
    }
  }

  template <class Block, int kBricks>
  BACKSPOOL_DEVICE static Levels of(const Span<Block, kBricks>& span, int index, int which) {
    const int g = threadIdx.x % kWarp / 4, c = threadIdx.x % 4;
    const Brick<Block>&first = span.bricks[0][index], &second = span.bricks[1][index];
    return {Block{},
            {first.shares[g][c], second.shares[g][c]},
            {first.scales[g], second.scales[g]},
            which};
  }

  /// sums[16, 8] += these weights times eight rows of x.
  BACKSPOOL_DEVICE void multiply(float (&sums)[4], const Pack<bf16, 8>& x) const {
    float unscaled[4] = {};
    mma(unscaled, words_[0], x.words[0], x.words[1]);
    mma(unscaled, words_[1], x.words[2], x.words[3]);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += scales_[i / 2] * unscaled[i];
  }

 private:
  /// (n / step - middle) / kLevelUnit, for the byte n in each half of a word. Read as a bfloat16,
  /// it is n * 2^-133, whether subnormal or not. So one multiply-add converts both, and exactly.
  BACKSPOOL_DEVICE static uint32_t centred(uint32_t bytes, float step, float middle) {
    const auto twice = [](float value) { return (__float_as_uint(value) >> 16) * 0x10001; };
    uint32_t pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"
        : "=r"(pair)
        : "r"(bytes), "r"(twice(0x1p127F / step)), "r"(twice(-middle / kLevelUnit)));
    return pair;
  }

  /// Of the lowest nibble in each half of a word. As the lowest bits of a bfloat16's exponent and
  /// the highest of its fraction, a level is 2^-126 of itself.
  BACKSPOOL_DEVICE static uint32_t from_tiny_floats(uint32_t word) {
    return centred((word << 6 & 0x01c001c0) | (word << 12 & 0x80008000), 128, 0);
  }

  uint32_t words_[2][4];
  float scales_[2];
};

}  // namespace backspool::gpu::blocks
