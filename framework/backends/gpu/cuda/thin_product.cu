// Products of up to 16 rows with a weight matrix, where reading the weights is all that counts.
//
// A block for each processor streams its share of the matrix through shared memory, eight rows of
// 1024 at a time. Each warp copies and multiplies 128 of those columns by itself. A sum does not
// care in which order its terms come, so a lane feeds the tensor cores whichever 16 bytes are
// easiest to load, and does the same for the inputs.
//
// Two blocks fit on a processor. So while one product and the small kernels after it run, the next
// is already filling its ring, and the memory stays busy from kernel to kernel.
#include "framework/backends/gpu/activation.cuh"
#include "framework/backends/gpu/cuda/kernels.h"
#include "framework/backends/gpu/cuda/tensor_cores.cuh"

namespace backspool::gpu {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp, kMostRows = 16;
constexpr int kOwn = 128, kSpan = kWarps * kOwn, kStageBytes = 8 * kSpan * 2;
/// Octets of weight rows that are summed at one time. A gated product pairs gates with values.
constexpr int kTogether = 4;

template <int kHalves>
constexpr int kStages = kHalves == 1 ? 6 : 5;

struct Thin {
  const bf16 *x, *weight, *bias;
  Target out;
  int rows, outputs, depth;
  int units_each;  ///< A block's share of the octets. Gate and value octets take turns.
  int is_gated;
  bool is_activated, is_settled;
  Activation activation;

  BACKSPOOL_DEVICE int first_row(int unit) const {
    return (unit >> is_gated) * 8 + (unit & is_gated) * outputs;
  }
};

/// Walks a block's stages: groups of units, then spans of the depth, then the units of the group.
struct Cursor {
  int group, unit, span = 0;

  BACKSPOOL_DEVICE void advance(const Thin& k, int end) {
    if (++unit < min(group + kTogether, end)) return;
    if ((span += kSpan) >= k.depth) span = 0, group += kTogether;
    unit = group;
  }
};

/// Where 16 bytes of a warp's [8, kOwn] part of a stage lie.
BACKSPOOL_DEVICE uint32_t chunk_at(uint32_t part, int row, int chunk) {
  return part + row * 2 * kOwn + (chunk ^ row % 2 * 4) * 16;
}

/// Adds up the warps' sums, and applies the bias and the activation.
BACKSPOOL_DEVICE void finish_group(const Thin& k, int group, int units, const float* of_warp) {
  const int which = threadIdx.x % kWarp / 8, within = threadIdx.x % 8;
  const int column = k.first_row(group + which) + within;
  const float bias = k.bias != nullptr && which < units ? float(k.bias[column]) : 0;
  for (int row = threadIdx.x / kWarp; row < k.rows; row += kWarps) {
    float y = bias;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) y += of_warp[(row * kWarps + w) * kWarp + threadIdx.x % kWarp];
    if (k.is_gated) {
      y = activate<Activation::swiglu, bf16>(y).value * __shfl_down_sync(~0U, y, 8);
    } else if (k.is_activated) {
      y = k.activation == Activation::gelu_tanh ? activate<Activation::gelu_tanh, bf16>(y).value
                                                : activate<Activation::gelu_erf, bf16>(y).value;
    }
    if (which < units && (which & k.is_gated) == 0)
      write(k.out, int64_t{row} * k.outputs + column, y);
  }
}

/// kHalves is how many eights of input rows there are.
template <int kHalves>
__global__ void __launch_bounds__(kThreads, kHalves == 1 ? 3 : 2)
    multiply_thin(const __grid_constant__ Thin k) {
  using P = Pack<bf16, 8>;
  constexpr int kRing = kStages<kHalves>;
  extern __shared__ __align__(128) char shared[];
  float* of_warp = reinterpret_cast<float*>(shared + kRing * kStageBytes);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, g = lane / 4, c = lane % 4;
  const uint32_t ring = shared_address(shared) + warp * kStageBytes / kWarps;
  const int begin = blockIdx.x * k.units_each,
            end = min(begin + k.units_each, k.outputs / 8 << k.is_gated);
  const int copied = warp * kOwn + lane % 16 * 8;
  const bf16* corner = k.weight + lane / 16 * k.depth + copied;
  const uint32_t to = chunk_at(ring, lane / 16, lane % 16);

  Cursor ahead{begin, begin};
  const auto fetch = [&](int stage) {
    if (ahead.group < end) {
      const bool exists = ahead.span + copied < k.depth;
      const bf16* from = corner + (int64_t{k.first_row(ahead.unit)} * k.depth + ahead.span);
#pragma unroll
      for (int row = 0; row < 8; row += 2)
        copy_chunk(to + stage * kStageBytes + row * 2 * kOwn, from + row * k.depth, exists);
      ahead.advance(k, end);
    }
    commit_copies();
  };
  struct Inputs {
    P packs[kOwn / 32][kHalves];
  };
  const auto load_inputs = [&](int span) {
    Inputs x;
#pragma unroll
    for (int i = 0; i < kOwn / 32 * kHalves; ++i) {
      const int row = i % kHalves * 8 + g, column = span + warp * kOwn + i / kHalves * 32 + c * 8;
      x.packs[i / kHalves][i % kHalves] =
          row < k.rows && column < k.depth ? P::at(k.x, row * k.depth + column) : P{};
    }
    return x;
  };
  let_next_start();
  if (!k.is_settled) wait_for_inputs();
  for (int stage = 0; stage < kRing; ++stage) fetch(stage);
  wait_for_inputs();

  Inputs next = load_inputs(0);
  int stage = 0;
  for (int group = begin; group < end; group += kTogether) {
    const int units = min(kTogether, end - group);
    float sums[kTogether][2 * kHalves] = {};
    for (int span = 0; span < k.depth; span += kSpan) {
      const Inputs x = next;
      next = load_inputs(span + kSpan < k.depth ? span + kSpan : 0);
#pragma unroll
      for (int unit = 0; unit < kTogether; ++unit) {
        if (unit == units) break;
        wait_for_copies<kRing - 1>();
        __syncwarp();
        // To the tensor cores, words 0 and 2 of a lane's weights are in an upper row, and words 1
        // and 3 in a lower one. Each of two products gets one of those right.
        float upper[kHalves][4] = {}, lower[kHalves][4] = {};
#pragma unroll
        for (int i = 0; i < kOwn / 32; ++i) {
          const P w = load_shared(chunk_at(ring, g, i * 4 + c) + stage * kStageBytes);
#pragma unroll
          for (int h = 0; h < kHalves; ++h) {
            warp_multiply(upper[h], w.words, x.packs[i][h].words[0], x.packs[i][h].words[2]);
            warp_multiply(lower[h], w.words, x.packs[i][h].words[1], x.packs[i][h].words[3]);
          }
        }
        __syncwarp();
        fetch(stage);
        stage = stage + 1 == kRing ? 0 : stage + 1;
#pragma unroll
        for (int i = 0; i < 2 * kHalves; ++i)
          sums[unit][i] += upper[i / 2][i % 2] + lower[i / 2][2 + i % 2];
      }
    }
    if (group > begin) __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      const int row = i / 2 * 8 + c * 2 + i % 2;
#pragma unroll
      for (int unit = 0; unit < kTogether; ++unit) {
        if (row < k.rows) of_warp[(row * kWarps + warp) * kWarp + unit * 8 + g] = sums[unit][i];
      }
    }
    __syncthreads();
    finish_group(k, group, units, of_warp);
  }
}

bool try_thin(Gpu& gpu, In x, In weight, In bias, Target out, int64_t rows, int64_t outputs,
              int64_t depth, const Activation* activation) {
  const int64_t shared_bytes =
      (rows <= 8 ? kStages<1> : kStages<2>)*kStageBytes + rows * kWarps * kTogether * 8 * 4;
  if (x.dtype != DType::bfloat16 || rows > kMostRows || depth % 8 != 0 || outputs % 8 != 0 ||
      depth > 1 << 26 || outputs > 1 << 29 || !is_aligned(x.data, weight.data) ||
      shared_bytes > gpu.shared_bytes) {
    return false;
  }
  const bool is_gated = activation != nullptr && *activation == Activation::swiglu;
  // A wide product is long enough to gain more from a second block than from the next one's start.
  const int64_t blocks = gpu.processors * (outputs >= 8000 ? 2 : 1);
  const int64_t octets = ceil_div(outputs, 8), each = ceil_div(octets, blocks);
  const Thin k{x.as<bf16>(),      weight.as<bf16>(),
               bias.as<bf16>(),   out,
               int(rows),         int(outputs),
               int(depth),        int(each << is_gated),
               is_gated,          activation != nullptr,
               weight.is_settled, activation != nullptr ? *activation : Activation{}};
  start(gpu, rows > 8 ? multiply_thin<2> : multiply_thin<1>,
        {dim3(ceil_div(octets, each)), kThreads, shared_bytes}, k);
  return true;
}

}  // namespace

bool try_thin(Gpu& gpu, const kernel::Matmul& k) {
  return k.b_transposed && try_thin(gpu, k.a, k.b, k.bias, k.c, k.m, k.n, k.k, nullptr);
}

bool try_thin(Gpu& gpu, const kernel::MlpUp& k) {
  return !k.pre &&
         try_thin(gpu, k.x, k.weight, k.bias, {k.out}, k.rows, k.hidden, k.width, &k.activation);
}

}  // namespace backspool::gpu
