// A grouped product on Ampere's tensor cores, in any layout. A block takes 128 x 128 of one group's
// result, and each of its eight warps 64 x 32. Both operands stream through a ring of stages.
#include "framework/backends/gpu/cuda/kernels.h"
#include "framework/backends/gpu/cuda/warp_products.cuh"
#include "framework/backends/gpu/groups.cuh"

namespace backspool::gpu {
namespace grouped {

constexpr int kThreads = 8 * kWarp, kSide = 128, kDepth = 64, kStages = 3;
constexpr int kTileBytes = 2 * kSide * kDepth, kSharedBytes = 2 * kStages * kTileBytes;

/// An operand whose `outer` rows or columns of the result meet the depth.
template <bool kDepthFirst>
struct Operand {
  using Tile =
      std::conditional_t<kDepthFirst, SharedTile<kDepth, kSide>, SharedTile<kSide, kDepth>>;
  const bf16* data;
  int outer, depth, first;

  BACKSPOOL_DEVICE void fetch(uint32_t to, int p) const {
    if constexpr (kDepthFirst) {
      fetch_tile<kThreads>(Tile{to}, data + int64_t{p} * outer + first, outer, depth - p,
                           outer - first);
    } else {
      fetch_tile<kThreads>(Tile{to}, data + int64_t{first} * depth + p, depth, outer - first,
                           depth - p);
    }
  }
};

/// Two neighbouring results.
BACKSPOOL_DEVICE void put_pair(Target c, int64_t at, float first, float second) {
  if (c.accumulate) {
    first += load(c, at);
    second += load(c, at + 1);
  }
  if (c.dtype == DType::float32) return Pack<float, 2>::of({first, second}).put(c.data, at);
  Pack<bf16, 2>::of({first, second}).put(c.data, at);
}

template <bool kMMajor, bool kNMajor>
__global__ void __launch_bounds__(kThreads, 2) gemm(const __grid_constant__ kernel::Matmul all) {
  extern __shared__ __align__(1024) char shared[];
  pdl_wait();
  const int across = ceil_div(all.n, kSide), index = blockIdx.x / across;
  const GroupTile tile = kMMajor ? GroupTile{int(blockIdx.y), index * kSide}
                                 : GroupTile::find(all.groups, index, kSide);
  if (tile.group < 0) return;
  const kernel::Matmul k = all.of_group(tile.group);
  const Operand<kMMajor> a{k.a.as<bf16>(), int(k.m), int(k.k), tile.top};
  const Operand<kNMajor> b{k.b.as<bf16>(), int(k.n), int(k.k), int(blockIdx.x % across * kSide)};
  const auto stage = [](int step) {
    return shared_address(shared) + step % kStages * 2 * kTileBytes;
  };
  const auto fetch = [&](int step) {
    if (step * kDepth < a.depth) {
      a.fetch(stage(step), step * kDepth);
      b.fetch(stage(step) + kTileBytes, step * kDepth);
    }
    cp_async_commit();
  };
  for (int step = 0; step < kStages - 1; ++step) fetch(step);

  const int top = threadIdx.x / kWarp % 2 * 64, side = threadIdx.x / kWarp / 2 * 32;
  float sums[4][16] = {};
  for (int step = 0; step * kDepth < a.depth; ++step) {
    cp_async_wait<kStages - 2>();
    __syncthreads();
    fetch(step + kStages - 1);
    const typename Operand<kMMajor>::Tile left{stage(step)};
    const typename Operand<kNMajor>::Tile right{stage(step) + kTileBytes};
#pragma unroll 1
    for (int p = 0; p < kDepth; p += 16) {
      const RightFragment halves[2] = {RightFragment::at<kNMajor>(right, side, p),
                                       RightFragment::at<kNMajor>(right, side + 16, p)};
#pragma unroll
      for (int u = 0; u < 4; ++u) {
        const LeftFragment rows = LeftFragment::at<kMMajor>(left, top + 16 * u, p);
        halves[0].add_to(sums[u], rows);
        halves[1].add_to(sums[u] + 8, rows);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 64; i += 2) {
    const int row = a.first + top + i / 16 * 16 + row_of(i);
    const int column = b.first + side + column_of(i % 16);
    if (row >= a.outer || column >= b.outer) continue;
    const auto bias = k.bias ? Pack<bf16, 2>::at(k.bias.data, column) : Pack<bf16, 2>{};
    put_pair(k.c, int64_t{row} * b.outer + column, sums[i / 16][i % 16] + bias[0],
             sums[i / 16][i % 16 + 1] + bias[1]);
  }
}

}  // namespace grouped

bool try_grouped_gemm(Gpu& gpu, const kernel::Matmul& k) {
  using namespace grouped;
  if (k.a.dtype != DType::bfloat16 || k.b.dtype != DType::bfloat16 || k.n % 8 != 0 ||
      (k.a_transposed ? k.m : k.k) % 8 != 0 || kSharedBytes > gpu.shared_bytes ||
      !is_aligned(k.a.data, k.b.data, k.c.data, k.bias.data)) {
    return false;
  }
  const int64_t across = ceil_div(k.n, kSide);
  const dim3 blocks = k.a_transposed ? dim3(ceil_div(k.m, kSide) * across, k.groups.count)
                                     : dim3(most_tiles(k, kSide) * across);
  launch_kernel(gpu,
                k.a_transposed   ? gemm<true, true>
                : k.b_transposed ? gemm<false, false>
                                 : gemm<false, true>,
                {blocks, kThreads, kSharedBytes}, k);
  return true;
}

}  // namespace backspool::gpu
