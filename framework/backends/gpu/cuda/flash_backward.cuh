// What the kernels of flash attention's backward pass share: their arguments, and how a team stores
// a gradient.
#pragma once

#include "framework/backends/gpu/cuda/flash.cuh"

namespace backspool::gpu::flash {

/// The first kernel leaves the others, for each pair of queries, both log-sum-exps (base 2) and
/// both deltas, in whole tiles.
constexpr int kStatisticBytes = kTile * 2 * sizeof(float);

struct Backward {
  AttentionProblem p;
  AttentionGradients d;
  float* statistics;
  float* column_sums;  ///< Of each warp's rows, for the bias. Optional.
  float dropout_scale = p.dropout.scale();

  BACKSPOOL_DEVICE float* statistics_of(int sequence, int head, int query) const {
    const int padded = (p.length + kTile - 1) / kTile * kTile;
    return statistics + 2 * ((int64_t{sequence} * p.queries.count + head) * padded + query);
  }

  template <class P>
  BACKSPOOL_DEVICE void store(const Sums<P, P::kWidth>& sums, const Heads& to,
                              const Assignment& mine) const {
    static_assert(P::kBands == 1);
    constexpr int D = P::kWidth;
    Fragment<P>::round(sums).store(to, mine);
    if (column_sums == nullptr || mine.own_first >= p.length) return;
    float own[D / 4] = {};  // The thread's columns, in order.
#pragma unroll
    for (int i = 0; i < std::size(sums); ++i) own[i / 4 * 2 + i % 2] += sums[i];
    // Eight lanes share each column. At every exchange, a lane gives away half of what it has.
    int first = 0;
#pragma unroll
    for (int turn = 0; turn < 3; ++turn) {
      const int lanes = 4 << turn, half = D / 8 >> turn;
      const bool is_upper = threadIdx.x & lanes;
      if (half == 0) own[0] += __shfl_xor_sync(~0U, own[0], lanes);
#pragma unroll
      for (int j = 0; j < D / 8; ++j) {
        if (j >= half) continue;
        const float low = own[j], high = own[j + half];
        own[j] = (is_upper ? high : low) + __shfl_xor_sync(~0U, is_upper ? low : high, lanes);
      }
      first += is_upper ? half : 0;
    }
    const int tiles = (p.length + kTile - 1) / kTile;
    const int64_t band =
        (int64_t{mine.sequence} * tiles + mine.own_first / kTile) * 4 + P::row_in(0) / 16;
    float* head = column_sums + band * to.row_stride +
                  (to.row<bf16>(0, mine.head, 0) - d.queries.array.as<bf16>());
#pragma unroll
    for (int j = 0; j < (D + 31) / 32; ++j) {
      const int column = P::column_of((first + j) / 2 * 4 + (first + j) % 2);
      if (column < to.size) head[column] = own[j];
    }
  }

  /// Scales the gradient of queries or keys, and rotates it back.
  template <class P>
  BACKSPOOL_DEVICE void store_unrotated(Sums<P, P::kWidth>& sums, const Heads& to,
                                        const Assignment& mine) const {
    const float factor = p.scale * dropout_scale;
#pragma unroll
    for (float& sum : sums) sum *= factor;
    if (d.frequencies != nullptr) {
      constexpr int kHalf = P::kWidth / 4;
      int positions[P::kRows];
#pragma unroll
      for (int r = 0; r < P::kRows; ++r)
        positions[r] = p.position_of(mine.sequence, mine.own_first + P::row_in(r));
#pragma unroll
      for (int i = 0; i < kHalf; ++i)
        rotate(sums[i], sums[i + kHalf],
               -positions[P::slot_of(i)] * d.frequencies[P::column_of(i)]);
    }
    store<P>(sums, to, mine);
  }
};

/// Fills `k.statistics`, and clears a counter for each tile of queries, if there are any.
void write_statistics(Gpu& gpu, const Backward& k, int* cleared = nullptr);
/// For Hopper and heads of up to 128, without dropout.
void run_single_pass(Gpu& gpu, const Backward& k);
/// For heads of more than 128.
void run_wide(Gpu& gpu, const Backward& k);

}  // namespace backspool::gpu::flash
