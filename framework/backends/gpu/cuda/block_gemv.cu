// Quantised weights against a few rows of x, as in decoding. As in gemv.cu, reading the matrix is
// the cost, two blocks of threads fit on a multiprocessor, and the next product fills its ring
// while this one ends. But an H100 delivers q4_0 weights so fast that there is time for only five
// instructions each. This takes about half of that.
//
// A block of threads takes one tile after another. Its warps take turns along the depth (split-K),
// and each streams its spans through its own ring buffer, with no barrier until the tile's end.
#include "framework/backends/gpu/cuda/block_products.cuh"

namespace backspool::gpu::blocks {
namespace {

constexpr int kRingStages = 5;

/// A little over 2 KB in either type.
template <class Block>
using GemvSpan = Span<Block, 4 / Brick<Block>::kWords>;

template <class Block>
using Rings = GemvSpan<Block>[kWarps][kRingStages];
/// The warps' sums for one row of x. Tiles use two of these in turn, which saves a barrier.
using RowSums = float2[2][kWarps][kBrickRows];

/// It is held to a third of the registers, which leaves room for the kernels between products.
template <class Block>
__global__ void __launch_bounds__(kThreads, 3) block_gemv(const __grid_constant__ Product k) {
  constexpr int kOwn = GemvSpan<Block>::kColumns, kStep = kWarps * kOwn;
  extern __shared__ __align__(128) char shared[];
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, c = threadIdx.x % 4;
  GemvSpan<Block>* ring = reinterpret_cast<Rings<Block>&>(*shared)[warp];
  RowSums* of_row = reinterpret_cast<RowSums*>(shared + sizeof(Rings<Block>));

  int next_tile = blockIdx.x, next_column = warp * kOwn;
  const auto fetch = [&](int stage) {
    if (next_tile < k.tiles()) ring[stage].fetch(k, next_tile, next_column);
    if ((next_column += kStep) >= k.depth) {
      next_column = warp * kOwn;
      next_tile += gridDim.x;
    }
    if (next_tile >= k.tiles()) pdl_launch_dependents();
    cp_async_commit();
  };
  if (!k.weights.is_settled) pdl_wait_alone();
#pragma unroll 1
  for (int stage = 0; stage < kRingStages && warp * kOwn < k.depth; ++stage) fetch(stage);
  pdl_wait_alone();

  // Past the depth, old inputs stay in these registers, and meet a scale of 0.
  Pack<bf16, 8> x[kOwn / kBlockWidth] = {};
  const bf16* inputs = k.x + (g * k.depth + 8 * c);
  const int own_depth = g < k.rows ? k.depth : 0;
  const auto load_inputs = [&](int column) {
#pragma unroll
    for (int i = 0; i < kOwn / kBlockWidth; ++i) {
      if (i / 2 * kBrickWidth < own_depth - column)
        x[i] = Pack<bf16, 8>::at(inputs + column, i * kBlockWidth);
    }
  };
  load_inputs(warp * kOwn);
  for (int tile = blockIdx.x, stage = 0, turn = 0; tile < k.tiles(); tile += gridDim.x, turn ^= 1) {
    float sums[4] = {};
#pragma unroll 1
    for (int column = warp * kOwn; column < k.depth; column += kStep) {
      cp_async_wait<kRingStages - 1>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kOwn / kBlockWidth; ++i)
        Levels::of(ring[stage], i / 2, i % 2).multiply(sums, x[i]);
      load_inputs(column + kStep < k.depth ? column + kStep : warp * kOwn);
      __syncwarp();
      fetch(stage);
      stage = stage + 1 == kRingStages ? 0 : stage + 1;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (2 * c + i < k.rows) of_row[2 * c + i][turn][warp][g] = {sums[i], sums[2 + i]};
    }
    __syncthreads();
    const int row = threadIdx.x / kBrickRows, within = threadIdx.x % kBrickRows;
    if (row >= k.rows) continue;
    float2 all = {};
#pragma unroll
    for (const auto& of_warp : of_row[row][turn]) {
      all.x += of_warp[within].x;
      all.y += of_warp[within].y;
    }
    k.finish(row, tile * kBrickRows + within, all);
  }
}

}  // namespace

bool try_gemv(Gpu& gpu, const Product& k) {
  // One block cannot unpack a multiprocessor's share of the bandwidth. All get equal numbers of
  // tiles, so that no last round runs on a few of them.
  const int blocks = ceil_div(k.tiles(), ceil_div(k.tiles(), 2 * gpu.multiprocessors));
  bool fits = false;
  with_block_type(k.weights.dtype, [&]<class Block>(Block) {
    const int64_t bytes = sizeof(Rings<Block>) + k.rows * sizeof(RowSums);
    fits = bytes <= gpu.shared_bytes;
    if (fits) launch_kernel(gpu, block_gemv<Block>, {dim3(blocks), kThreads, bytes}, k);
  });
  return fits;
}

}  // namespace backspool::gpu::blocks
