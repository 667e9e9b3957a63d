// Products of up to 16 rows with a weight matrix, where reading the weights is all that counts.
//
// A block takes 16 rows of weights, and its warps share their length. They go from memory straight
// into the tensor cores as the left operand: a sum does not care in which order its terms come, so
// a lane can feed whichever 16 bytes are easiest to load, if it does the same for the inputs. Blocks
// ask for their weights before the previous kernel ends, which keeps the memory busy across kernels.
#include "framework/backends/gpu/activation.cuh"
#include "framework/backends/gpu/cuda/tensor_cores.cuh"
#include "framework/backends/gpu/products.h"

namespace backspool::gpu {
namespace {

constexpr int kWarps = 8, kMostRows = 16, kStep = 32;

struct Thin {
  const bf16 *x, *weight, *bias;
  Target out;
  int rows, outputs, depth;
  bool is_activated;
  Activation activation;
  int ahead;

  BACKSPOOL_PORTABLE bool is_gated() const { return is_activated && activation == Activation::swiglu; }
  /// A gated block has 8 gates and their 8 values.
  BACKSPOOL_DEVICE int weight_row(int i) const {
    if (!is_gated()) return min(blockIdx.x * 16 + i, outputs - 1);
    return min(blockIdx.x * 8 + i % 8, outputs - 1) + i / 8 * outputs;
  }
};

template <int kOctets>
__global__ void __launch_bounds__(kWarps* kWarp) multiply_thin(Thin k) {
  using P = Pack<bf16, 8>;
  constexpr int kAhead = 4;
  __shared__ float of_warp[kWarps][kOctets * 8][17];
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, c = threadIdx.x % 4;
  if (threadIdx.x < 16 && k.ahead > 0) {
    prefetch(k.weight + int64_t{k.weight_row(threadIdx.x)} * k.depth, 2 * min(k.depth, k.ahead));
  }
  const bf16* upper = k.weight + int64_t{k.weight_row(g)} * k.depth;
  const bf16* lower = k.weight + int64_t{k.weight_row(g + 8)} * k.depth;
  wait_for_inputs();

  float sums[kOctets][4] = {};
  for (int first = warp * kAhead * kStep + c * 8; first - c * 8 < k.depth; first += kWarps * kAhead * kStep) {
    P high[kAhead], low[kAhead], x[kAhead][kOctets];
#pragma unroll
    for (int a = 0; a < kAhead; ++a) {
      const int p = first + a * kStep;
      high[a] = p < k.depth ? P::at(upper, p) : P{};
      low[a] = p < k.depth ? P::at(lower, p) : P{};
#pragma unroll
      for (int o = 0; o < kOctets; ++o) {
        x[a][o] = p < k.depth && o * 8 + g < k.rows ? P::at(k.x, (o * 8 + g) * k.depth + p) : P{};
      }
    }
#pragma unroll
    for (int a = 0; a < kAhead; ++a) {
#pragma unroll
      for (int w = 0; w < 4; w += 2) {
        const uint32_t left[4] = {high[a].words[w], low[a].words[w], high[a].words[w + 1],
                                  low[a].words[w + 1]};
#pragma unroll
        for (int o = 0; o < kOctets; ++o) {
          warp_multiply(sums[o], left, x[a][o].words[w], x[a][o].words[w + 1]);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kOctets * 4; ++i) {
    of_warp[warp][i / 4 * 8 + c * 2 + i % 2][g + i % 4 / 2 * 8] = sums[i / 4][i % 4];
  }
  __syncthreads();

  const int each = k.is_gated() ? 8 : 16, row = threadIdx.x / each, mine = threadIdx.x % each;
  const int column = blockIdx.x * each + mine;
  if (row >= k.rows || column >= k.outputs) return;
  const auto total = [&](int i) {
    float sum = k.bias != nullptr ? float(k.bias[k.weight_row(i)]) : 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) sum += of_warp[w][row][i];
    return sum;
  };
  float y = total(mine);
  if (k.is_gated()) {
    y = activate<Activation::swiglu, bf16>(y).value * total(mine + 8);
  } else if (k.is_activated) {
    y = k.activation == Activation::gelu_tanh ? activate<Activation::gelu_tanh, bf16>(y).value
                                              : activate<Activation::gelu_erf, bf16>(y).value;
  }
  write(k.out, int64_t{row} * k.outputs + column, y);
}

bool try_thin(Gpu& gpu, In x, In weight, In bias, Target out, int64_t rows, int64_t outputs,
              int64_t depth, const Activation* activation) {
  if (x.dtype != DType::bfloat16 || rows > kMostRows || depth % 8 != 0 || depth > 1 << 26 ||
      outputs > 1 << 29 || !is_aligned(x.data, weight.data)) {
    return false;
  }
  const Thin k{x.as<bf16>(), weight.as<bf16>(), bias.as<bf16>(), out, int(rows), int(outputs),
               int(depth), activation != nullptr, activation != nullptr ? *activation : Activation{},
               knob("THIN_AHEAD", 8192)};
  const Grid grid{dim3(ceil_div(outputs, k.is_gated() ? 8 : 16)), kWarps * kWarp, knob("THIN_SMEM", 0) << 10};
  start(gpu, rows <= 8 ? multiply_thin<1> : multiply_thin<2>, grid, k);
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
