// out = activation(x weight^T + bias) on Hopper, for a server's tens of rows. As in gemv.cu, the
// cost is reading the weights, and the aim is never to let the memory idle.
//
// A block multiplies all of x by 128 rows of the weights: for a gated activation, 64 gates and
// their 64 values. One thread streams both through a ring buffer by TMA, and a warpgroup multiplies
// them. Most matrices have fewer such tiles than the card has multiprocessors, so blocks also split
// the depth (split-K). They add up their sums in this kernel, in half the time that a second would
// take.
//
// An adapter's term is a few more steps of the depth. Each half of the tile fetches its own part of
// B, at that part's columns of u. What lies outside a part arrives as zeros.
//
// With programmatic dependent launch, the next product fills its ring while the small kernels
// between them run. Its blocks go wherever there is room, but a multiprocessor cannot take in two
// blocks' share of the bandwidth. So a ring is made too large for two to fit.
#include "framework/backends/gpu/activation.cuh"
#include "framework/backends/gpu/cuda/kernels.h"
#include "framework/backends/gpu/cuda/tma.cuh"

namespace backspool::gpu {
namespace {

constexpr int kHalf = 64, kDepth = 64, kWarpgroup = 4 * kWarp, kMostSplits = 8;
using Tile = SharedTile<kHalf, kDepth>;
/// A stage has the two halves of the weights, and then x.
constexpr int kStageBytes = 3 * Tile::kBytes;

struct ThinGemm {
  CUtensorMap x, weight, u, parts[kernel::Diagonal::kMostParts];
  kernel::Diagonal up;
  const bf16* bias;
  Out out;
  float4* partial;  ///< [tiles, splits, 16 fragments, kWarpgroup]
  unsigned* tickets;
  int rows, outputs, steps, splits, stages;
  bool is_gated, is_activated, is_swiglu, has_constant_weights, has_constant_adapter;
};

#if BACKSPOOL_HOPPER

/// Where each half of this block's weights starts.
BACKSPOOL_DEVICE int first_weight(const ThinGemm& k, int half) {
  return k.is_gated ? blockIdx.y * kHalf + half * k.outputs : (2 * blockIdx.y + half) * kHalf;
}

/// The part of the adapter that has a half's weights, or -1.
BACKSPOOL_DEVICE int part_of(const ThinGemm& k, int half) {
  int found = -1;
  for (int i = 0, output = first_weight(k, half); i < k.up.count; ++i)
    found = output >= k.up.parts[i].first_output && output < k.up.parts[i].end() ? i : found;
  return found;
}

/// This block's steps of the depth.
struct Split {
  int first, steps;
  int first_rank = 0;  ///< The column of u at which the adapter's steps begin.

  BACKSPOOL_DEVICE explicit Split(const ThinGemm& k) {
    int all = k.steps;
    if (k.up.count > 0) {
      const int low = part_of(k, 0), high = part_of(k, 1), last = max(low, high);
      if (last >= 0) {
        first_rank = k.up.parts[low < 0 ? high : low].first_rank;
        all += ceil_div(k.up.parts[last].first_rank + k.up.parts[last].rank - first_rank, kDepth);
      }
    }
    first = all * blockIdx.x / k.splits;
    steps = all * (blockIdx.x + 1) / k.splits - first;
  }
  BACKSPOOL_DEVICE int column(int step) const { return (first + step) * kDepth; }
};

struct Ring {
  uint32_t address;
  int stages;

  BACKSPOOL_DEVICE Tile tile(int stage, int which) const {
    return {address + stage * kStageBytes + which * Tile::kBytes};
  }
  BACKSPOOL_DEVICE Mbarrier full(int stage) const {
    return {address + stages * kStageBytes + stage * 16};
  }
  BACKSPOOL_DEVICE Mbarrier empty(int stage) const { return {full(stage).address + 8}; }

  BACKSPOOL_DEVICE void produce(const ThinGemm& k, Split mine) const {
    const int own = k.steps - mine.first;  // The steps before the adapter's.
    const auto rank_at = [&](int step) { return mine.first_rank + (step - own) * kDepth; };
    const auto fetch_weights = [&](int step, int stage) {
      full(stage).arrive_and_expect(kStageBytes);
      for (int half = 0; half < 2; ++half) {
        const uint32_t to = tile(stage, half).address;
        if (step < own) {
          tma_load_once(to, k.weight, full(stage), mine.column(step), first_weight(k, half));
        } else {
          const int part = max(part_of(k, half), 0);  // In a gap, any part gives zeros.
          tma_load_once(to, k.parts[part], full(stage), rank_at(step) - k.up.parts[part].first_rank,
                        first_weight(k, half) - k.up.parts[part].first_output);
        }
      }
    };
    const auto fetch_inputs = [&](int step, int stage) {
      tma_load(tile(stage, 2).address, step < own ? k.x : k.u, full(stage),
               step < own ? mine.column(step) : rank_at(step), 0);
    };
    prefetch_tensor_map(k.x);
    if (k.up.count > 0) {
      prefetch_tensor_map(k.u);
      for (int half = 0; half < 2; ++half) prefetch_tensor_map(k.parts[max(part_of(k, half), 0)]);
    }
    const int ahead = min(mine.steps, stages);
    const int early = !k.has_constant_weights  ? 0
                      : k.has_constant_adapter ? ahead
                                               : min(ahead, own);
    int step = 0;
    for (; step < early; ++step) fetch_weights(step, step);
    pdl_wait_alone();
    for (; step < ahead; ++step) fetch_weights(step, step);
    for (step = 0; step < ahead; ++step) fetch_inputs(step, step);
    for (int step = stages, stage = 0, phase = 0; step < mine.steps; ++step) {
      empty(stage).wait(phase);
      fetch_weights(step, stage);
      fetch_inputs(step, stage);
      if (++stage == stages) {
        stage = 0;
        ++phase;
      }
    }
  }

  BACKSPOOL_DEVICE void consume(const ThinGemm& k, float (&sums)[kHalf], int steps) const {
    for (int step = 0, stage = 0, phase = 0; step < steps; ++step) {
      // The next product's weights would only compete with those still to be asked for.
      if (step + stages >= steps) pdl_launch_dependents();
      full(stage).wait(phase);
      wgmma_fence();
#pragma unroll
      for (int p = 0; p < kDepth; p += 16)
        wgmma_ss<128, false, false>(sums, tile(stage, 2).descriptor(0, p),
                                    tile(stage, 0).descriptor(0, p), true);
      wgmma_commit();
      wgmma_wait<0>();
      fence_registers(sums);
      if (threadIdx.x % kWarp == 0) empty(stage).arrive();
      if (++stage == stages) {
        stage = 0;
        ++phase;
      }
    }
  }
};

/// Takes a thread's accumulator fragments for the same columns of each half, from `first` on. Few
/// warps run this, so no loop has a branch, and their instructions overlap.
template <int N>
BACKSPOOL_DEVICE void epilogue(const ThinGemm& k, int first, float (&sums)[N]) {
  constexpr int kEach = N / 2;
  const auto column_of = [&](int i) {
    return first + i % kEach / 4 * 8 + int(threadIdx.x) % 4 * 2 + i % 2;
  };
  const int top = threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4;
  const int starts[2] = {first_weight(k, 0), first_weight(k, 1)};
  if (k.bias != nullptr) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      sums[i] +=
          float(k.bias[min(starts[i / kEach] + column_of(i), (k.outputs << k.is_gated) - 1)]);
  }
  if (k.is_swiglu) {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      sums[i] = activated(Activation::swiglu, sums[i], sums[kEach + i]);
  } else if (k.is_gated) {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      sums[i] = activated(Activation::geglu, sums[i], sums[kEach + i]);
  } else if (k.is_activated) {
#pragma unroll
    for (float& sum : sums) sum = activated(Activation::gelu_tanh, sum, 1);
  }
  const auto store = [&]<class T>(T* out) {
    out += int64_t{top} * k.outputs;
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      // A gated product's values start at `outputs`, so they are not stored.
      const int down = i / 2 % 2 * 8, output = starts[i / kEach] + column_of(i);
      const float pair[2] = {sums[i], sums[i + 1]};
      if (top + down < k.rows && output < k.outputs)
        Pack<T, 2>::of(pair).put(out, down * k.outputs + output);
    }
  };
  k.out.dtype == DType::float32 ? store(k.out.as<float>()) : store(k.out.as<bf16>());
}

/// Returns when this warp's fellows in the other splits have come too, and shows it what they
/// wrote. A tile's blocks are neighbours in the grid, so those that wait never keep the others from
/// starting.
BACKSPOOL_DEVICE void meet_other_splits(const ThinGemm& k) {
  // Each ticket has a cache line to itself.
  unsigned* ticket = k.tickets + blockIdx.y * kWarpgroup + threadIdx.x / kWarp * kWarp;
  __syncwarp();
  if (threadIdx.x % kWarp == 0) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(ticket) : "memory");
    for (unsigned count = 0; count < k.splits;)
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(ticket) : "memory");
    atomicInc(ticket, 2 * k.splits - 1);  // The last to leave makes it 0 again.
  }
  __syncwarp();
}

/// The splits swap their sums through the L2 cache. Each finishes some of the tile's columns, eight
/// of each half at a time, and adds in one order whoever came first.
BACKSPOOL_DEVICE void add_splits(const ThinGemm& k, const float (&own)[kHalf]) {
  const auto partial = [&](int split, int fragment) {
    return k.partial + ((blockIdx.y * k.splits + split) * 16 + fragment) * kWarpgroup + threadIdx.x;
  };
#pragma unroll
  for (int i = 0; i < kHalf; i += 4)
    __stcg(partial(blockIdx.x, i / 4), {own[i], own[i + 1], own[i + 2], own[i + 3]});
  meet_other_splits(k);
#pragma unroll 1
  for (int group = blockIdx.x; group < kHalf / 8; group += k.splits) {
    float4 parts[2 * kMostSplits];
#pragma unroll
    for (int i = 0; i < 2 * kMostSplits; ++i)
      parts[i] = __ldcg(partial(min(i / 2, k.splits - 1), i % 2 * 8 + group));
    float sums[8] = {};
#pragma unroll
    for (int i = 0; i < 2 * kMostSplits; ++i) {
      float* to = sums + i % 2 * 4;
      if (i / 2 < k.splits) {
        to[0] += parts[i].x;
        to[1] += parts[i].y;
        to[2] += parts[i].z;
        to[3] += parts[i].w;
      }
    }
    epilogue(k, group * 8, sums);
  }
}

#endif

/// The last warp is the producer.
__global__ void __launch_bounds__(kWarpgroup + kWarp)
    thin_gemm(const __grid_constant__ ThinGemm k) {
#if BACKSPOOL_HOPPER
  extern __shared__ __align__(1024) char shared[];
  const Ring ring{shared_address(shared), k.stages};
  const Split mine(k);
  if (mine.steps <= k.stages) pdl_launch_dependents();
  if (threadIdx.x < k.stages) {
    ring.full(threadIdx.x).initialize(1);
    ring.empty(threadIdx.x).initialize(kWarpgroup / kWarp);
    Mbarrier::fence_initialization();
  }
  __syncthreads();
  if (__shfl_sync(~0U, threadIdx.x / kWarpgroup, 0) == 1) {
    if (threadIdx.x == kWarpgroup) ring.produce(k, mine);
    return;
  }
  pdl_wait_alone();
  float sums[kHalf] = {};
  ring.consume(k, sums, mine.steps);
  k.splits == 1 ? epilogue(k, 0, sums) : add_splits(k, sums);
#endif
}

/// No half of a tile may straddle the edge of a part.
bool suits_tiles(const kernel::LowRank& adapter, int64_t outputs) {
  const kernel::Diagonal& up = adapter.right;
  const auto suits = [](const kernel::Diagonal::Part& part) {
    return part.first_output % kHalf == 0 && part.outputs % kHalf == 0 && part.outputs > 0 &&
           part.rank % 8 == 0 && part.matrix.dtype == DType::bfloat16 &&
           is_aligned(part.matrix.data);
  };
  return outputs % kHalf == 0 && !adapter.is_backward && is_aligned(adapter.left.data) &&
         std::all_of(up.parts, up.parts + up.count, suits);
}

}  // namespace

bool try_thin_gemm(Gpu& gpu, const kernel::Matmul& k, const Activation* activation) {
  const bool is_gated = activation != nullptr && inputs_per_output(*activation) == 2;
  const int64_t outputs = k.n >> is_gated;
  if (!gpu.is_hopper || k.a.dtype != DType::bfloat16 || k.m > kHalf || k.c.accumulate ||
      k.k % 8 != 0 || outputs % 2 != 0 || k.k > 1 << 26 || k.n > 1 << 22 ||
      !is_aligned(k.a.data, k.b.data, k.c.data) ||
      (k.adapter && !suits_tiles(k.adapter, outputs)) ||
      (activation != nullptr &&
       (*activation == Activation::gelu_erf || *activation == Activation::clamped_swiglu))) {
    return false;
  }
  const auto matrix = [&](In array, int64_t rows, int64_t width) {
    return make_tensor_map(array.data, {width, rows, 1, 1}, {width, width, width}, kHalf, kDepth);
  };
  const int tiles = ceil_div(k.n, 2 * kHalf), steps = ceil_div(k.k, kDepth);
  const int splits = std::clamp(gpu.multiprocessors / tiles, 1, std::min(steps, kMostSplits));
  // More tiles than multiprocessors even themselves out, so then two blocks may share one.
  const int stages = tiles <= gpu.multiprocessors ? 5 : 4;
  const Scratch<float4> partial(gpu, splits > 1 ? splits * tiles * 16 * kWarpgroup : 0);
  ThinGemm product{.x = matrix(k.a, k.m, k.k),
                   .weight = matrix(k.b, k.n, k.k),
                   .up = k.adapter.right,
                   .bias = k.bias.as<bf16>(),
                   .out = k.c,
                   .partial = partial.data(),
                   .tickets = gpu.tickets,
                   .rows = int(k.m),
                   .outputs = int(outputs),
                   .steps = steps,
                   .splits = splits,
                   .stages = stages,
                   .is_gated = is_gated,
                   .is_activated = activation != nullptr,
                   .is_swiglu = is_gated && *activation == Activation::swiglu,
                   .has_constant_weights = k.b.is_settled,
                   .has_constant_adapter = k.adapter.right.parts[0].matrix.is_settled};
  if (k.adapter) product.u = matrix(k.adapter.left, k.m, product.up.rank);
  for (int i = 0; i < product.up.count; ++i) {
    const kernel::Diagonal::Part& part = product.up.parts[i];
    product.parts[i] = matrix(part.matrix, part.outputs, part.rank);
  }
  launch_kernel(gpu, thin_gemm,
                {dim3(splits, tiles), kWarpgroup + kWarp, stages * (kStageBytes + 16)}, product);
  return true;
}

}  // namespace backspool::gpu
