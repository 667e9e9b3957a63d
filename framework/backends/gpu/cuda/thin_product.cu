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
#include "framework/backends/gpu/cuda/tensor_cores.cuh"
#include "framework/backends/gpu/products.h"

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
  int octets_each;  ///< A block's share of the outputs.
  bool is_activated, is_settled;
  Activation activation;

  BACKSPOOL_PORTABLE int parts() const { return is_activated ? inputs_per_output(activation) : 1; }
};

/// Walks a block's stages: groups of octets, then spans of the depth, then octets of the group.
struct Cursor {
  int group, span = 0, unit = 0;

  /// Units count gate and value octets alike.
  BACKSPOOL_DEVICE int weight_row(const Thin& k, int which, int within) const {
    const int index = group + which;
    if (k.parts() == 1) return min(index * 8 + within, k.outputs - 1);
    return min(index / 2 * 8 + within, k.outputs - 1) + index % 2 * k.outputs;
  }
  BACKSPOOL_DEVICE void advance(const Thin& k, int end) {
    if (++unit < min(kTogether, end - group)) return;
    unit = 0;
    if ((span += kSpan) < k.depth) return;
    span = 0;
    group += kTogether;
  }
};

/// Where 16 bytes of a warp's [8, kOwn] part of a stage lie.
BACKSPOOL_DEVICE uint32_t chunk_at(uint32_t part, int row, int chunk) {
  return part + row * 2 * kOwn + (chunk ^ row % 2 * 4) * 16;
}

/// Adds up the warps' sums, and applies the bias and the activation.
BACKSPOOL_DEVICE void finish_group(const Thin& k, Cursor at, int units, const float* of_warp) {
  const int each = kTogether * 8 / k.parts();
  for (int i = threadIdx.x; i < k.rows * each; i += kThreads) {
    const int row = i / each, unit = i % each / 8 * k.parts(), within = i % 8;
    const int column = (at.group + unit) / k.parts() * 8 + within;
    if (unit >= units || column >= k.outputs) continue;
    const auto total = [&](int which) {
      float sum = k.bias != nullptr ? float(k.bias[at.weight_row(k, which, within)]) : 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) sum += of_warp[((row * kWarps + w) * kTogether + which) * 8 + within];
      return sum;
    };
    float y = total(unit);
    if (k.parts() == 2) {
      y = activate<Activation::swiglu, bf16>(y).value * total(unit + 1);
    } else if (k.is_activated) {
      y = k.activation == Activation::gelu_tanh ? activate<Activation::gelu_tanh, bf16>(y).value
                                                : activate<Activation::gelu_erf, bf16>(y).value;
    }
    write(k.out, int64_t{row} * k.outputs + column, y);
  }
}

/// kHalves is how many eights of input rows there are.
template <int kHalves>
__global__ void __launch_bounds__(kThreads, kHalves == 1 ? 3 : 2) multiply_thin(const __grid_constant__ Thin k) {
  using P = Pack<bf16, 8>;
  constexpr int kRing = kStages<kHalves>;
  extern __shared__ __align__(128) char shared[];
  float* of_warp = reinterpret_cast<float*>(shared + kRing * kStageBytes);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, g = lane / 4, c = lane % 4;
  const uint32_t ring = shared_address(shared) + warp * kStageBytes / kWarps;
  const int begin = blockIdx.x * k.octets_each * k.parts();
  const int end = min(begin + k.octets_each * k.parts(), (k.outputs + 7) / 8 * k.parts());

  Cursor ahead{begin};
  const auto fetch = [&](int stage) {
    if (ahead.group < end) {
      const int column = ahead.span + warp * kOwn + lane % 16 * 8;
#pragma unroll
      for (int row = lane / 16; row < 8; row += 2) {
        const bf16* from = k.weight + int64_t{ahead.weight_row(k, ahead.unit, row)} * k.depth;
        copy_chunk(chunk_at(ring + stage * kStageBytes, row, lane % 16), column < k.depth ? from + column : from, column < k.depth);
      }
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
      x.packs[i / kHalves][i % kHalves] = row < k.rows && column < k.depth ? P::at(k.x, row * k.depth + column) : P{};
    }
    return x;
  };
  let_next_start();
  if (!k.is_settled) wait_for_inputs();
  for (int stage = 0; stage < kRing; ++stage) fetch(stage);
  wait_for_inputs();

  Inputs next = load_inputs(0);
  int stage = 0;
  for (Cursor at{begin}; at.group < end; at.group += kTogether) {
    const int units = min(kTogether, end - at.group);
    float sums[kTogether][4] = {};
    for (int span = 0; span < k.depth; span += kSpan) {
      const Inputs x = next;
      next = load_inputs(span + kSpan < k.depth ? span + kSpan : 0);
#pragma unroll
      for (int unit = 0; unit < kTogether; ++unit) {
        if (unit == units) break;
        wait_for_copies<kRing - 1>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < kOwn / 32; ++i) {
          const P w = load_shared(chunk_at(ring + stage * kStageBytes, g, i * 4 + c));
          const P upper = x.packs[i][0], lower = kHalves == 2 ? x.packs[i][kHalves - 1] : P{};
#pragma unroll
          for (int j = 0; j < 4; j += 2) {
            warp_multiply(sums[unit], {upper.words[j], lower.words[j], upper.words[j + 1], lower.words[j + 1]}, w.words[j], w.words[j + 1]);
          }
        }
        __syncwarp();
        fetch(stage);
        stage = stage + 1 == kRing ? 0 : stage + 1;
      }
    }
    if (at.group > begin) __syncthreads();
#pragma unroll
    for (int i = 0; i < kTogether * 2 * kHalves; ++i) {
      const int unit = i / (2 * kHalves), slot = i % (2 * kHalves), row = slot / 2 * 8 + g;
      if (row < k.rows) of_warp[((row * kWarps + warp) * kTogether + unit) * 8 + c * 2 + slot % 2] = sums[unit][slot];
    }
    __syncthreads();
    finish_group(k, at, units, of_warp);
  }
}

bool try_thin(Gpu& gpu, In x, In weight, In bias, Target out, int64_t rows, int64_t outputs,
              int64_t depth, const Activation* activation) {
  const int64_t shared_bytes = (rows <= 8 ? kStages<1> : kStages<2>) * kStageBytes + rows * kWarps * kTogether * 8 * 4;
  if (x.dtype != DType::bfloat16 || rows > kMostRows || depth % 8 != 0 || depth > 1 << 26 ||
      outputs > 1 << 29 || !is_aligned(x.data, weight.data) || shared_bytes > gpu.shared_bytes) {
    return false;
  }
  const int64_t octets = ceil_div(outputs, 8), each = ceil_div(octets, gpu.processors);
  const Thin k{x.as<bf16>(), weight.as<bf16>(), bias.as<bf16>(), out, int(rows), int(outputs), int(depth), int(each),
               activation != nullptr, weight.is_settled && knob("SETTLED", 1), activation != nullptr ? *activation : Activation{}};
  start(gpu, rows <= 8 ? multiply_thin<1> : multiply_thin<2>, {dim3(ceil_div(octets, each)), kThreads, shared_bytes}, k);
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
