// Makes the operands of FP8 products. The tensor cores take FP8 only with the summed axis
// contiguous, and an array meets two products that sum over different axes. So it is written twice,
// once transposed, from one read.
//
// A block takes 128 rows of 64 columns, and a thread 4 rows of 8. A thread transposes its own bytes
// in registers, into words of four rows each. The words then change hands in shared memory, so that
// each column leaves as 128 contiguous bytes.
//
// An MLP's activation and its gradient are a block's widest arrays. They are computed here, on the
// way, and never exist in bfloat16: that saves over half of this file's traffic.
#include <cuda_fp8.h>

#include "framework/backends/gpu/activation.cuh"

namespace backspool::gpu {
namespace {

using Eight = Pack<bf16, 8>;
using Patch = Eight[4];
constexpr int kTileRows = 128, kTileColumns = 64, kThreads = 256;

/// Of a thread's patch.
BACKSPOOL_DEVICE int64_t first_row() {
  return int64_t{blockIdx.y} * kTileRows + threadIdx.x / 8 * 4;
}
BACKSPOOL_DEVICE int first_column() { return blockIdx.x * kTileColumns + threadIdx.x % 8 * 8; }

template <__nv_fp8_interpretation_t kFormat>
BACKSPOOL_DEVICE void narrow(const Patch& patch, float scale, uint32_t (&words)[4][2]) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const Eight& row = patch[i / 2];
    const auto pair = [&](int j) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({row[j] * scale, row[j + 1] * scale}, __NV_SATFINITE,
                                      kFormat);
    };
    words[i / 2][i % 2] = pair(i % 2 * 4) | pair(i % 2 * 4 + 2) << 16;
  }
}

BACKSPOOL_DEVICE void raise_range(const Patch& patch, float* largest) {
  __nv_bfloat162 both{};
#pragma unroll
  for (int i = 0; i < 16; ++i)
    both =
        __hmax2(both, __habs2(reinterpret_cast<const __nv_bfloat162&>(patch[i / 4].words[i % 4])));
  // Floats that are not negative sort as their bits do. Few warps raise it, so most only look.
  const unsigned bits = __reduce_max_sync(~0U, __float_as_uint(float(__hmax(both.x, both.y))));
  auto* held = reinterpret_cast<unsigned*>(largest);
  if (threadIdx.x % kWarp == 0 && bits > load_from_l2(held)) atomicMax(held, bits);
}

/// Writes one part, `columns` wide, of an array that has kParts side by side. The whole block calls
/// it, with zeros outside the array, and with another kTurn each time.
template <int kTurn, int kParts = 1>
BACKSPOOL_DEVICE void put(const Patch& patch, const kernel::Float8Target& to, float step,
                          int64_t rows, int64_t columns, int part = 0) {
  __shared__ __align__(16) uint32_t tile[kTileColumns][kTileRows / 4];
  uint32_t words[4][2];
  to.is_e5m2() ? narrow<__NV_E5M2>(patch, 1 / step, words)
               : narrow<__NV_E4M3>(patch, 1 / step, words);
  if (to.rows && first_row() < rows && first_column() < columns) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int64_t at = ((first_row() + r) * kParts + part) * columns + first_column();
      *reinterpret_cast<uint2*>(to.rows.as<uint8_t>() + at) = {words[r][0], words[r][1]};
    }
  }
  if (to.transposed) {
    // A column's words are swizzled by its group of eight, so that a warp's stores share no bank.
    const int group = threadIdx.x % 8;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const unsigned bytes = 0x40 + 0x11 * (j % 4);
      tile[8 * group + j][threadIdx.x / 8 ^ 4 * group] =
          __byte_perm(__byte_perm(words[0][j / 4], words[1][j / 4], bytes),
                      __byte_perm(words[2][j / 4], words[3][j / 4], bytes), 0x5410);
    }
    __syncthreads();
    const int64_t row = int64_t{blockIdx.y} * kTileRows + 16 * group;
#pragma unroll
    for (int c = threadIdx.x / 8, i = 0; i < 2; ++i, c += kThreads / 8) {
      const int64_t column = blockIdx.x * kTileColumns + c;
      if (row >= rows || column >= columns) continue;
      *reinterpret_cast<uint4*>(to.transposed.as<uint8_t>() + (part * columns + column) * rows +
                                row) = *reinterpret_cast<uint4*>(&tile[c][4 * group ^ c / 8 * 4]);
    }
  }
  raise_range(patch, to.range + 1);
}

__global__ void __launch_bounds__(kThreads) quantize(const __grid_constant__ kernel::Quantize k) {
  pdl_wait();
  Patch x = {};
  if (first_row() < k.rows && first_column() < k.columns) {
#pragma unroll
    for (int r = 0; r < 4; ++r)
      x[r] = Eight::at(k.x.data, (first_row() + r) * k.columns + first_column());
  }
  put<0>(x, k.to, k.to.step_for(*k.to.range), k.rows, k.columns);
}

template <Activation kKind, bool kBackward>
__global__ void __launch_bounds__(kThreads, kBackward ? 3 : 4)
    activate_and_quantize(const __grid_constant__ kernel::QuantizedActivation k) {
  using Inputs = ActivationInputs<kKind, bf16, 8>;
  constexpr int kParts = Inputs::kParts;
  pdl_wait();
  const bool is_inside = first_row() < k.rows && first_column() < k.hidden;
  const auto at = [&](int r) { return (first_row() + r) * k.hidden + first_column(); };
  Inputs pre[4] = {};
  Patch out = {}, dpre[kParts];
#pragma unroll
  for (int r = 0; r < 4 && is_inside; ++r) {
    pre[r] = Inputs::at(k.pre.data, first_row() + r, first_column(), k.hidden);
    if (kBackward) out[r] = Eight::at(k.dout.data, at(r));
  }
  const float out_step = k.narrow_out.step_for(*k.narrow_out.range);
  const float dpre_step = kBackward ? k.narrow_dpre.step_for(*k.narrow_dpre.range) : 0;
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    float unused[kParts][8] = {};
    out[r] = kBackward ? pre[r].differentiate(out[r], unused) : pre[r].output();
    if (is_inside && k.out) out[r].put(k.out.data, at(r));
    if (is_inside && k.dpre) pre[r].put(k.dpre.data, first_row() + r, first_column(), k.hidden);
#pragma unroll
    for (int i = 0; i < kParts; ++i) dpre[i][r] = pre[r].parts[i];
  }
  put<0>(out, k.narrow_out, out_step, k.rows, k.hidden);
  if constexpr (kBackward) put<1, kParts>(dpre[0], k.narrow_dpre, dpre_step, k.rows, k.hidden);
  if constexpr (kBackward && kParts == 2)
    put<2, 2>(dpre[1], k.narrow_dpre, dpre_step, k.rows, k.hidden, 1);
}

/// Runs once every block has read the old range.
__global__ void update_ranges(kernel::Float8Target first, kernel::Float8Target second) {
  pdl_wait();
  const kernel::Float8Target to = threadIdx.x == 0 ? first : second;
  if (to.range == nullptr) return;
  if (to.step != nullptr) *to.step = to.step_for(to.range[0]);
  if (isfinite(to.range[1]))
    to.range[0] = fmaxf(kernel::Float8Target::kDecay * to.range[0], to.range[1]);
  to.range[1] = 0;
}

Grid tiles_of(int64_t rows, int64_t columns) {
  check_limit(rows, 65535 * kTileRows, "the rows of an FP8 operand");
  return {dim3(ceil_div(columns, kTileColumns), ceil_div(rows, kTileRows)), kThreads};
}

}  // namespace

void run(Gpu& gpu, const kernel::Quantize& k) {
  launch_kernel(gpu, quantize, tiles_of(k.rows, k.columns), k);
  launch_kernel(gpu, update_ranges, {1, 1}, k.to, k.to);
}

void run(Gpu& gpu, const kernel::QuantizedActivation& k) {
  with_activation(k.activation, [&](auto kind) {
    launch_kernel(gpu,
                  k.dout ? activate_and_quantize<decltype(kind)::value, true>
                         : activate_and_quantize<decltype(kind)::value, false>,
                  tiles_of(k.rows, k.hidden), k);
  });
  launch_kernel(gpu, update_ranges, {1, 2}, k.narrow_out, k.narrow_dpre);
}

}  // namespace backspool::gpu
