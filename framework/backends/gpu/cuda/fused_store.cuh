// The plainest epilogue of fused_gemm.cuh.
#pragma once

#include "framework/backends/gpu/cuda/fused_gemm.cuh"

namespace backspool::gpu::fused {

/// Adds the bias, and stores. A warp takes whole rows of the tile.
template <bool kIsBackward>
struct Store {
  static constexpr bool kNMajor = kIsBackward;
  const bf16* bias;
  bf16* out;
  int rows, columns;

  BACKSPOOL_DEVICE int first_weight(int tile, int half) const {
    return tile * kColumns + half * (kColumns / 2);
  }

  BACKSPOOL_DEVICE void run(TileIndex at, ResultTile tile, int thread) const {
    using Eight = Pack<bf16, 8>;
    constexpr int kAhead = 8;
    const int within = thread % kWarp * 8, column = at.column * kColumns + within;
    if (column >= columns) return;
    const Eight shift = bias != nullptr ? Eight::at(bias, at.group * columns + column) : Eight{};
    const int top = at.top, height = at.height;
    bf16* corner = out + int64_t{top} * columns + column;
    for (int first = thread / kWarp; first < height; first += kAhead * kEpilogueWarps) {
      Eight batch[kAhead];
#pragma unroll
      for (int a = 0; a < kAhead; ++a)
        batch[a] = load_shared(tile.chunk((first + a * kEpilogueWarps) % kRows, within));
#pragma unroll
      for (int a = 0, r = first; a < kAhead; ++a, r += kEpilogueWarps) {
        if (r < height) store_whole(corner + r * columns, add_pairs(batch[a], shift));
      }
    }
  }
};

}  // namespace backspool::gpu::fused
