// Products by single warps, on tiles in shared memory. Every card from Ampere on has them.
// tensor_cores.cuh explains the fragments.
#pragma once

#include "framework/backends/gpu/cuda/tensor_cores.cuh"

namespace backspool::gpu {

/// kThreads neighbouring threads start copying a tile. Past `rows` and `columns` it gets zeros.
template <int kThreads, class Tile>
BACKSPOOL_DEVICE void fetch_tile(Tile tile, const bf16* from, int64_t stride, int rows,
                                 int columns = Tile::kWidth) {
  constexpr int kAcross = Tile::kWidth / 8;
  const int column = threadIdx.x % kAcross * 8;
#pragma unroll
  for (int i = 0; i < Tile::kRows * kAcross / kThreads; ++i) {
    const int row = i * (kThreads / kAcross) + threadIdx.x % kThreads / kAcross;
    const bool exists = row < rows && column < columns;
    cp_async(tile.chunk(row, column), exists ? from + row * stride + column : from, exists);
  }
}

/// A 16 x 16 left operand. Pair i is at row `row_of(2 * i)` and column `column_of(2 * i)`.
struct LeftFragment {
  uint32_t pairs[4];

  /// From a tile that is [rows, depth], or if kTransposed, [depth, rows].
  template <bool kTransposed = false, class Tile>
  BACKSPOOL_DEVICE static LeftFragment at(Tile tile, int row, int p) {
    const int within = threadIdx.x % 8, quarter = threadIdx.x % kWarp / 8;
    row += quarter % 2 * 8;
    p += quarter / 2 * 8;
    LeftFragment left;
    ldmatrix<kTransposed>(left.pairs,
                          kTransposed ? tile.chunk(p + within, row) : tile.chunk(row + within, p));
    return left;
  }
  /// From eight of a thread's sums.
  BACKSPOOL_DEVICE static LeftFragment of(const float* x) {
    return {{pack_pair(x[0], x[1]), pack_pair(x[2], x[3]), pack_pair(x[4], x[5]),
             pack_pair(x[6], x[7])}};
  }
  BACKSPOOL_DEVICE float operator[](int i) const { return from_pair(pairs[i / 2], i % 2); }
};

/// Where a thread's sum i lies in its warp's 16 rows.
BACKSPOOL_DEVICE int row_of(int i) { return threadIdx.x % kWarp / 4 + i / 2 % 2 * 8; }
BACKSPOOL_DEVICE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

/// A 16 x 16 right operand.
struct RightFragment {
  uint32_t pairs[4];

  /// From a tile that is [columns, depth], or if kNMajor, [depth, columns].
  template <bool kNMajor, class Tile>
  BACKSPOOL_DEVICE static RightFragment at(Tile tile, int column, int p) {
    const int within = threadIdx.x % 8, quarter = threadIdx.x % kWarp / 8;
    column += quarter / 2 * 8;
    p += quarter % 2 * 8;
    RightFragment right;
    ldmatrix<kNMajor>(right.pairs,
                      kNMajor ? tile.chunk(p + within, column) : tile.chunk(column + within, p));
    return right;
  }
  /// Adds to eight of a thread's sums.
  BACKSPOOL_DEVICE void add_to(float* sums, const LeftFragment& left) const {
    mma(sums, left.pairs, pairs[0], pairs[1]);
    mma(sums + 4, left.pairs, pairs[2], pairs[3]);
  }
};

/// sums[16, 2 * N] += left times 16 steps of the depth, from `p` on, of the tile from `column` on.
template <bool kNMajor, int N, class Tile>
BACKSPOOL_DEVICE void add_product(float (&sums)[N], const LeftFragment& left, Tile tile, int column,
                                  int p) {
#pragma unroll
  for (int i = 0; i < N; i += 8)
    RightFragment::at<kNMajor>(tile, column + 2 * i, p).add_to(sums + i, left);
}

}  // namespace backspool::gpu
