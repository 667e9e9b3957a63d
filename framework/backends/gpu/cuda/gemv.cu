// out = activation(x weight^T + bias) for up to 16 rows of x, as in decoding: a batched GEMV. Each
// weight is used so few times that reading the matrix is all the cost. So the aim is to read it
// once, and never to let the memory idle.
//
// The matrix is cut into tiles of eight rows, and a block takes a run of tiles. It streams them
// through a ring buffer in shared memory, 1024 columns at a time. The depth is split among its
// warps (split-K): each copies and multiplies 128 of those columns by itself, with no barrier until
// the epilogue adds up their sums. A sum does not care in which order its terms come, so a lane
// feeds the tensor cores whichever 16 bytes are easiest to load, and does the same for the inputs.
//
// Two blocks fit on a multiprocessor. So with programmatic dependent launch, the next product fills
// its ring while this one ends and the small kernels between them run. It may start only when this
// one has asked for its last weights: earlier, it would take bandwidth and leave that gap unused.
#include "framework/backends/gpu/activation.cuh"
#include "framework/backends/gpu/cuda/kernels.h"
#include "framework/backends/gpu/cuda/tensor_cores.cuh"

namespace backspool::gpu {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp, kMostRows = 16;
constexpr int kOwn = 128, kSpan = kWarps * kOwn, kStageBytes = 8 * kSpan * 2;
/// Tiles that are summed at one time, and share their loads of x. A gated product pairs gates with
/// values.
constexpr int kBatch = 4;

template <int kInputTiles>
constexpr int kStages = kInputTiles == 1 ? 6 : 5;

struct Gemv {
  const bf16 *x, *weight, *bias;
  Target out;
  int rows, outputs, depth;
  int tiles_each;  ///< A block's share. Tiles of gates and of values take turns.
  int is_gated;
  bool is_activated, has_constant_weights;
  Activation activation;

  BACKSPOOL_DEVICE int first_row(int tile) const {
    return (tile >> is_gated) * 8 + (tile & is_gated) * outputs;
  }
};

/// Walks a block's stages: batches of tiles, then spans of the depth, then the tiles of the batch.
struct Cursor {
  int batch, tile, span = 0;

  BACKSPOOL_DEVICE void advance(const Gemv& k, int end) {
    if (++tile < min(batch + kBatch, end)) return;
    if ((span += kSpan) >= k.depth) {
      span = 0;
      batch += kBatch;
    }
    tile = batch;
  }
};

/// Where 16 bytes of a warp's [8, kOwn] part of a stage lie.
BACKSPOOL_DEVICE uint32_t chunk_at(uint32_t part, int row, int chunk) {
  return part + row * 2 * kOwn + (chunk ^ row % 2 * 4) * 16;
}

/// Adds up the warps' sums, and applies the bias and the activation.
BACKSPOOL_DEVICE void epilogue(const Gemv& k, int batch, int tiles, const float* of_warp) {
  const int which = threadIdx.x % kWarp / 8, within = threadIdx.x % 8;
  const int column = k.first_row(batch + which) + within;
  const float bias = k.bias != nullptr && which < tiles ? float(k.bias[column]) : 0;
  for (int row = threadIdx.x / kWarp; row < k.rows; row += kWarps) {
    float y = bias;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) y += of_warp[(row * kWarps + w) * kWarp + threadIdx.x % kWarp];
    if (k.is_activated) y = activated(k.activation, y, __shfl_down_sync(~0U, y, 8));
    if (which < tiles && (which & k.is_gated) == 0)
      write(k.out, int64_t{row} * k.outputs + column, y);
  }
}

/// kInputTiles is how many tiles of eight rows x has.
template <int kInputTiles>
__global__ void __launch_bounds__(kThreads, kInputTiles == 1 ? 3 : 2)
    gemv(const __grid_constant__ Gemv k) {
  using P = Pack<bf16, 8>;
  constexpr int kRing = kStages<kInputTiles>;
  extern __shared__ __align__(128) char shared[];
  float* of_warp = reinterpret_cast<float*>(shared + kRing * kStageBytes);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, g = lane / 4, c = lane % 4;
  const uint32_t ring = shared_address(shared) + warp * kStageBytes / kWarps;
  const int begin = blockIdx.x * k.tiles_each,
            end = min(begin + k.tiles_each, k.outputs / 8 << k.is_gated);
  const int copied = warp * kOwn + lane % 16 * 8;
  const bf16* corner = k.weight + lane / 16 * k.depth + copied;
  const uint32_t to = chunk_at(ring, lane / 16, lane % 16);

  Cursor ahead{begin, begin};
  const auto fetch = [&](int stage) {
    if (ahead.batch < end) {
      const bool exists = ahead.span + copied < k.depth;
      const bf16* from = corner + (int64_t{k.first_row(ahead.tile)} * k.depth + ahead.span);
#pragma unroll
      for (int row = 0; row < 8; row += 2)
        cp_async(to + stage * kStageBytes + row * 2 * kOwn, from + row * k.depth, exists);
      ahead.advance(k, end);
    }
    if (ahead.batch >= end) pdl_launch_dependents();
    cp_async_commit();
  };
  struct Inputs {
    P packs[kOwn / 32][kInputTiles];
  };
  const auto load_inputs = [&](int span) {
    Inputs x;
#pragma unroll
    for (int i = 0; i < kOwn / 32 * kInputTiles; ++i) {
      const int row = i % kInputTiles * 8 + g,
                column = span + warp * kOwn + i / kInputTiles * 32 + c * 8;
      x.packs[i / kInputTiles][i % kInputTiles] =
          row < k.rows && column < k.depth ? P::at(k.x, row * k.depth + column) : P{};
    }
    return x;
  };
  // Weights that no earlier kernel writes can be fetched while those kernels still run.
  if (!k.has_constant_weights) pdl_wait_alone();
  for (int stage = 0; stage < kRing; ++stage) fetch(stage);
  pdl_wait_alone();

  Inputs next = load_inputs(0);
  int stage = 0;
  for (int batch = begin; batch < end; batch += kBatch) {
    const int tiles = min(kBatch, end - batch);
    float sums[kBatch][2 * kInputTiles] = {};
    for (int span = 0; span < k.depth; span += kSpan) {
      const Inputs x = next;
      next = load_inputs(span + kSpan < k.depth ? span + kSpan : 0);
#pragma unroll
      for (int tile = 0; tile < kBatch; ++tile) {
        if (tile == tiles) break;
        cp_async_wait<kRing - 1>();
        __syncwarp();
        // To the tensor cores, words 0 and 2 of a lane's weights are in an upper row, and words 1
        // and 3 in a lower one. Each of two products gets one of those right.
        float upper[kInputTiles][4] = {}, lower[kInputTiles][4] = {};
#pragma unroll
        for (int i = 0; i < kOwn / 32; ++i) {
          const P w = load_shared(chunk_at(ring, g, i * 4 + c) + stage * kStageBytes);
#pragma unroll
          for (int h = 0; h < kInputTiles; ++h) {
            mma(upper[h], w.words, x.packs[i][h].words[0], x.packs[i][h].words[2]);
            mma(lower[h], w.words, x.packs[i][h].words[1], x.packs[i][h].words[3]);
          }
        }
        __syncwarp();
        fetch(stage);
        stage = stage + 1 == kRing ? 0 : stage + 1;
#pragma unroll
        for (int i = 0; i < 2 * kInputTiles; ++i)
          sums[tile][i] += upper[i / 2][i % 2] + lower[i / 2][2 + i % 2];
      }
    }
    if (batch > begin) __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * kInputTiles; ++i) {
      const int row = i / 2 * 8 + c * 2 + i % 2;
#pragma unroll
      for (int tile = 0; tile < kBatch; ++tile) {
        if (row < k.rows) of_warp[(row * kWarps + warp) * kWarp + tile * 8 + g] = sums[tile][i];
      }
    }
    __syncthreads();
    epilogue(k, batch, tiles, of_warp);
  }
}

}  // namespace

bool try_gemv(Gpu& gpu, const kernel::Matmul& k, const Activation* activation) {
  const bool is_gated = activation != nullptr && inputs_per_output(*activation) == 2;
  const int64_t outputs = k.n >> is_gated;
  const int64_t shared_bytes =
      (k.m <= 8 ? kStages<1> : kStages<2>)*kStageBytes + k.m * kWarps * kBatch * 8 * 4;
  if (k.a.dtype != DType::bfloat16 || k.m > kMostRows || k.k % 8 != 0 || outputs % 8 != 0 ||
      k.k > 1 << 26 || outputs > 1 << 29 || !is_aligned(k.a.data, k.b.data) ||
      shared_bytes > gpu.shared_bytes) {
    return false;
  }
  // A wide product is long enough to gain more from a second block than from the next one's start.
  const int64_t blocks = gpu.multiprocessors * (outputs >= 8000 ? 2 : 1);
  const int64_t all_tiles = ceil_div(outputs, 8), each = ceil_div(all_tiles, blocks);
  const Gemv product{.x = k.a.as<bf16>(),
                     .weight = k.b.as<bf16>(),
                     .bias = k.bias.as<bf16>(),
                     .out = k.c,
                     .rows = int(k.m),
                     .outputs = int(outputs),
                     .depth = int(k.k),
                     .tiles_each = int(each << is_gated),
                     .is_gated = is_gated,
                     .is_activated = activation != nullptr,
                     .has_constant_weights = k.b.is_settled,
                     .activation = activation != nullptr ? *activation : Activation{}};
  launch_kernel(gpu, k.m > 8 ? gemv<2> : gemv<1>,
                {dim3(ceil_div(all_tiles, each)), kThreads, shared_bytes}, product);
  return true;
}

}  // namespace backspool::gpu
