// Quantised weights against a server's tens of rows. Here x is as much to read as the weights, so a
// block of threads shares up to 64 of its rows among eight tiles, one for each warp. Both stream
// through shared memory, 256 columns at a time.
//
// A matrix may have too few tiles to fill the card that way. Then blocks also split the depth
// (split-K), and a second kernel adds up their sums.
#include "framework/backends/gpu/cuda/block_products.cuh"
#include "framework/backends/gpu/cuda/kernels.h"

namespace backspool::gpu {
namespace blocks {
namespace {

constexpr int kGemmStages = 2, kSpanColumns = 256;

/// kInputTiles is how many tiles of eight rows of x a block takes.
template <class Block, int kInputTiles>
struct GemmStage {
  Span<Block, kSpanColumns / kBrickWidth> weights[kWarps];
  /// With the padding, neighbouring rows share no bank.
  Pack<bf16, 8> inputs[kInputTiles][kInputRows][kSpanColumns / 8 + 4];
};

/// How many blocks fit in the largest shared memory.
template <class Block, int kInputTiles>
constexpr int kResident = kGemmStages * sizeof(GemmStage<Block, kInputTiles>) < 113 << 10 ? 2 : 1;

/// blockIdx.y picks `spans_each` spans of the depth. With `partial`, its sums are left there.
template <class Block, int kInputTiles>
__global__ void __launch_bounds__(kThreads, kResident<Block, kInputTiles>)
    block_gemm(const __grid_constant__ Product k, int spans_each, float2* partial) {
  using Stage = GemmStage<Block, kInputTiles>;
  extern __shared__ __align__(128) char shared[];
  Stage* stages = reinterpret_cast<Stage*>(shared);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, g = lane / 4, c = lane % 4;
  // Neighbouring blocks take the same weights, which all but one then find in the L2 cache.
  const int bands = (k.rows + 8 * kInputTiles - 1) / (8 * kInputTiles);
  const int top = blockIdx.x % bands * 8 * kInputTiles, tile = blockIdx.x / bands * kWarps + warp;
  const int first = blockIdx.y * spans_each,
            steps = min(spans_each, (k.depth + kSpanColumns - 1) / kSpanColumns - first);

  const auto fetch_weights = [&](int step) {
    if (step < steps)
      stages[step % kGemmStages].weights[warp].fetch(k, tile, (first + step) * kSpanColumns);
  };
  const auto fetch_inputs = [&](int step) {
    const int column = (first + step) * kSpanColumns + 8 * lane;
    const int rows = column < k.depth ? k.rows - top - warp : 0;
    const bf16* from = k.x + ((top + warp) * k.depth + column);
    const uint32_t to = shared_address(&stages[step % kGemmStages].inputs[0][warp][lane]);
#pragma unroll
    for (int i = 0; i < kInputTiles && step < steps; ++i, from += kInputRows * k.depth)
      cp_async(to + i * sizeof(stages->inputs[0]), from, i * kInputRows < rows);
    cp_async_commit();
  };
  pdl_launch_dependents();
  if (!k.weights.is_settled) pdl_wait();
  for (int step = 0; step < kGemmStages - 1; ++step) fetch_weights(step);
  pdl_wait();
  for (int step = 0; step < kGemmStages - 1; ++step) fetch_inputs(step);

  float sums[kInputTiles][4] = {};
  for (int step = 0; step < steps; ++step) {
    cp_async_wait<kGemmStages - 2>();
    __syncthreads();
    fetch_weights(step + kGemmStages - 1);
    fetch_inputs(step + kGemmStages - 1);
    const Stage& stage = stages[step % kGemmStages];
#pragma unroll(8 / kInputTiles)
    for (int brick = 0; brick < kSpanColumns / kBrickWidth; ++brick) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const Levels levels = Levels::of(stage.weights[warp], brick, which);
        const int column = brick * kBrickWidth + which * kBlockWidth + 8 * c;
#pragma unroll
        for (int i = 0; i < kInputTiles; ++i)
          levels.multiply(sums[i], Pack<bf16, 8>::at(stage.inputs[i][g], column));
      }
    }
  }

  // The sums go through shared memory, so that a warp writes neighbouring pairs of one row.
  constexpr int kPairs = 8 * kWarps, kResultStride = kPairs + 4;
  float2* results = reinterpret_cast<float2*>(shared);
  static_assert(8 * kInputTiles * kResultStride * sizeof(float2) <= sizeof(Stage));
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * kInputTiles; ++i) {
    const float* four = sums[i / 2];
    results[(i / 2 * 8 + 2 * c + i % 2) * kResultStride + 8 * warp + g] = {four[i % 2],
                                                                           four[2 + i % 2]};
  }
  __syncthreads();
  const int pair = blockIdx.x / bands * kPairs + threadIdx.x % kPairs;
  const int end = pair < k.pairs ? min(8 * kInputTiles, k.rows - top) : 0;
  for (int row = threadIdx.x / kPairs; row < end; row += kThreads / kPairs) {
    const float2 both = results[row * kResultStride + threadIdx.x % kPairs];
    if (partial == nullptr) {
      k.finish(top + row, pair, both);
    } else {
      partial[(int64_t{blockIdx.y} * k.rows + top + row) * k.pairs + pair] = both;
    }
  }
}

__global__ void add_splits(const __grid_constant__ Product k, const float2* partial, int splits) {
  pdl_wait();
  const int pair = thread_index(), row = blockIdx.y;
  if (pair >= k.pairs) return;
  float2 all = {};
#pragma unroll 8
  for (int64_t split = 0; split < splits; ++split) {
    const float2 part = partial[(split * k.rows + row) * k.pairs + pair];
    all.x += part.x;
    all.y += part.y;
  }
  k.finish(row, pair, all);
}

/// Takes as many rows of x at a time as are needed, and as shared memory has room for.
template <class Block, int kInputTiles>
bool launch_gemm(Gpu& gpu, const Product& k) {
  constexpr int kBytes = kGemmStages * sizeof(GemmStage<Block, kInputTiles>);
  if constexpr (kInputTiles > 2) {
    if (k.rows <= 4 * kInputTiles || kBytes > gpu.shared_bytes)
      return launch_gemm<Block, kInputTiles / 2>(gpu, k);
  }
  if (kBytes > gpu.shared_bytes) return false;
  const int64_t blocks = ceil_div(k.tiles(), kWarps) * ceil_div(k.rows, 8 * kInputTiles);
  const int64_t resident = gpu.multiprocessors * (2 * kBytes < gpu.shared_bytes ? 2 : 1);
  const int64_t spans = ceil_div(k.depth, kSpanColumns);
  const int spans_each = ceil_div(spans, std::clamp<int64_t>(resident / blocks, 1, 16));
  const int splits = ceil_div(spans, spans_each);
  const Scratch<float2> partial(gpu, splits > 1 ? int64_t{splits} * k.rows * k.pairs : 0);
  launch_kernel(gpu, block_gemm<Block, kInputTiles>, {dim3(blocks, splits), kThreads, kBytes}, k,
                spans_each, splits > 1 ? partial.data() : nullptr);
  if (splits > 1) {
    launch_kernel(gpu, add_splits, {dim3(ceil_div(k.pairs, kThreads), k.rows), kThreads}, k,
                  partial.data(), splits);
  }
  return true;
}

}  // namespace
}  // namespace blocks

bool try_blocks(Gpu& gpu, const kernel::Matmul& k, const Activation* activation) {
  using namespace blocks;
  // A gate and its value must lie at the same row of their strips.
  const int64_t outputs = activation != nullptr ? k.n / inputs_per_output(*activation) : k.n;
  if (k.a.dtype != DType::bfloat16 || !k.b.is_interleaved || k.m > kMostBlockRows ||
      k.k > 1 << 22 || k.n > 1 << 29 || outputs % kBrickRows != 0 || !is_aligned(k.a.data)) {
    return false;
  }
  const Product product = Product::of(k, activation);
  if (k.m <= kInputRows) return blocks::try_gemv(gpu, product);
  bool fits = false;
  with_block_type(k.b.dtype,
                  [&]<class Block>(Block) { fits = launch_gemm<Block, 8>(gpu, product); });
  return fits;
}

}  // namespace backspool::gpu
