// The few device operations that NVIDIA and AMD spell differently.
//
// BACKSPOOL_EMULATE_64_LANES makes pairs of NVIDIA warps act as one of AMD's. It is slow, and lets
// the tests check every reduction and tile map at that width without an AMD card.
#pragma once

#include <cstdint>
#include <cstring>

#include "framework/backends/gpu/runtime.h"

#ifdef __HIPCC__
#include <hip/hip_fp16.h>
#define __grid_constant__
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define BACKSPOOL_HOPPER 1
#else
#define BACKSPOOL_HOPPER 0
#endif

#define BACKSPOOL_DEVICE __device__ __forceinline__

namespace backspool::gpu {

/// What one lane holds of a 16 x 16 tile, or of 16 steps of a product's depth.
using Quad = float[4];

#ifdef __HIPCC__

constexpr int kWarp = 64;

struct bf16 {
  uint16_t bits;

  bf16() = default;
  BACKSPOOL_DEVICE explicit bf16(float value) {
    const uint32_t wide = __float_as_uint(value);
    bits = (isnan(value) ? wide | 0x400000U : wide + 0x7fffU + (wide >> 16 & 1U)) >> 16;
  }
  BACKSPOOL_DEVICE operator float() const { return __uint_as_float(uint32_t{bits} << 16); }
};

BACKSPOOL_DEVICE uint32_t pack_pair(float low, float high) {
  return bf16(low).bits | uint32_t{bf16(high).bits} << 16;
}
BACKSPOOL_DEVICE float fast_exp2(float x) { return exp2f(x); }
BACKSPOOL_DEVICE float fast_log2(float x) { return log2f(x); }
BACKSPOOL_DEVICE float fast_tanh(float x) { return tanhf(x); }
BACKSPOOL_DEVICE void prefetch_to_l2(const void* /*data*/) {}
template <class T>
BACKSPOOL_DEVICE T load_from_l2(const T* from) {
  return *static_cast<const volatile T*>(from);
}
template <class T>
BACKSPOOL_DEVICE T shuffle(T value, int lane, int lanes = kWarp) {
  return __shfl(value, lane, lanes);
}
template <class T>
BACKSPOOL_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor(value, mask);
}

template <class T>
BACKSPOOL_DEVICE void mfma(Quad& sums, const Quad& a, const Quad& b) {
  using Floats = float __attribute__((ext_vector_type(4)));
  using Halves = short __attribute__((ext_vector_type(4)));
  Floats d = {sums[0], sums[1], sums[2], sums[3]};
  if constexpr (sizeof(T) == 2) {
    Halves left, right;
    for (int i = 0; i < 4; ++i) {
      left[i] = __float_as_uint(a[i]) >> 16;
      right[i] = __float_as_uint(b[i]) >> 16;
    }
    d = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(left, right, d, 0, 0, 0);
  } else {
    for (int i = 0; i < 4; ++i) d = __builtin_amdgcn_mfma_f32_16x16x4f32(a[i], b[i], d, 0, 0, 0);
  }
  for (int i = 0; i < 4; ++i) sums[i] = d[i];
}

#else

using bf16 = __nv_bfloat16;

BACKSPOOL_DEVICE uint32_t pack_pair(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

/// 2^x in one instruction, to two units in the last place.
BACKSPOOL_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// The same for log2(x), but from 0.5 to 2 it is only good to 2^-22.
BACKSPOOL_DEVICE float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Good to 11 bits, three more than bfloat16 keeps.
BACKSPOOL_DEVICE float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Starts moving a line into the L2 cache. It is safe before `pdl_wait`.
BACKSPOOL_DEVICE void prefetch_to_l2(const void* data) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(data));
}

/// Reads what another block of this kernel wrote.
template <class T>
BACKSPOOL_DEVICE T load_from_l2(const T* from) {
  return __ldcg(from);
}

#ifdef BACKSPOOL_EMULATE_64_LANES
constexpr int kWarp = 64;
#else
constexpr int kWarp = 32;
#endif

/// The value in another lane of this thread's group of `lanes`.
template <class T>
BACKSPOOL_DEVICE T shuffle(T value, int lane, int lanes = kWarp) {
  if constexpr (kWarp == 64) {
    __shared__ T box[512];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    const auto meet = [&] {
      asm volatile("barrier.sync %0, 64;" ::"r"(1 + thread / 64) : "memory");
    };
    if (lanes == 64) {
      box[thread] = value;
      meet();
      value = box[thread / 64 * 64 + lane];
      meet();
      return value;
    }
  }
  return __shfl_sync(~0U, value, lane, lanes);
}

template <class T>
BACKSPOOL_DEVICE T shuffle_xor(T value, int mask) {
  if (kWarp == 64 && mask >= 32) return shuffle(value, threadIdx.x % kWarp ^ mask);
  return __shfl_xor_sync(~0U, value, mask);
}

/// AMD's MFMA instruction, for 64 lanes. With g = lane / 16 and n = lane % 16, a lane gives
/// a[n, 4g + i] and b[4g + i, n], and holds sums[4g + i, n].
template <class T>
BACKSPOOL_DEVICE void mfma(Quad& sums, const Quad& a, const Quad& b) {
  const int g = threadIdx.x % kWarp / 16, n = threadIdx.x % 16;
#pragma unroll 1
  for (int p = 0; p < 16; ++p) {
    const float right = shuffle(b[p % 4], p / 4 * 16 + n);
    for (int i = 0; i < 4; ++i) sums[i] += shuffle(a[p % 4], p / 4 * 16 + 4 * g + i) * right;
  }
}

#endif

}  // namespace backspool::gpu
