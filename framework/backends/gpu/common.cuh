// What all GPU kernels are written in: launches, packs of elements, and reductions.
#pragma once

#include <algorithm>
#include <type_traits>

#include "framework/backends/gpu/gpu.h"
#include "framework/backends/gpu/intrinsics.cuh"

namespace backspool::gpu {

constexpr float kLog2e = 1.4426950409F;

// Launching.

struct Grid {
  dim3 blocks, threads;
  int64_t shared_bytes = 0;
};

/// On Hopper this is a programmatic dependent launch (PDL): the kernel may start while those before
/// it still run, which hides the cost of launching. So every kernel must call `pdl_wait` before it
/// touches memory.
template <class... Parameters, class... Arguments>
void launch_kernel(const Gpu& gpu, void (*kernel)(Parameters...), Grid grid,
                   const Arguments&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0) return;
#ifdef __HIPCC__
  check_limit(int64_t{grid.blocks.x} * grid.threads.x, UINT32_MAX, "a kernel's threads");
  kernel<<<grid.blocks, grid.threads, grid.shared_bytes, gpu.stream>>>(arguments...);
  check(hipGetLastError(), "launching a kernel");
#else
  if (grid.shared_bytes > 32 << 10) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(grid.shared_bytes)),
          "reserving shared memory");
  }
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, static_cast<size_t>(grid.shared_bytes),
                                  gpu.stream,  &early,       gpu.is_hopper ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
#endif
}

/// Lets the next kernel start, once every block of this one has said so.
BACKSPOOL_DEVICE void pdl_launch_dependents() {
#if BACKSPOOL_HOPPER
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Waits until the kernels before this one have ended, and their writes are visible. The next one
/// will not start before this one ends.
BACKSPOOL_DEVICE void pdl_wait_alone() {
#if BACKSPOOL_HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The same, but the next may start.
BACKSPOOL_DEVICE void pdl_wait() {
  pdl_launch_dependents();
  pdl_wait_alone();
}

/// HIP takes fewer than 2^32 threads along each dimension, so a longer grid is folded into z. The
/// build that imitates it folds early, so that ordinary tests do. 0 is for never.
#if defined(__HIPCC__)
constexpr int64_t kFoldThreads = UINT32_MAX;
#elif defined(BACKSPOOL_EMULATE_64_LANES)
constexpr int64_t kFoldThreads = 1 << 18;
#else
constexpr int64_t kFoldThreads = 0;
#endif

/// At least a thread for each of `count` items, which `thread_index` numbers.
inline Grid grid_for(int64_t count, int threads = 256) {
  const int64_t blocks = ceil_div(count, threads);
  check_limit(blocks, INT32_MAX, "a kernel's blocks");
  const int64_t folds =
      kFoldThreads > 0 && blocks > 0 ? ceil_div(blocks, kFoldThreads / threads) : 1;
  return {dim3(ceil_div(blocks, folds), 1, folds), static_cast<unsigned>(threads)};
}

BACKSPOOL_DEVICE int64_t block_index() {
  return kFoldThreads > 0 ? int64_t{blockIdx.z} * gridDim.x + blockIdx.x : blockIdx.x;
}

BACKSPOOL_DEVICE int64_t thread_index() { return block_index() * blockDim.x + threadIdx.x; }

/// Calls `body` with a value of the activation type.
template <class Body>
void with_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::float32:
      return body(float{});
    case DType::bfloat16:
      return body(bf16{});
    case DType::float16:
    case DType::int32:
    case DType::float8_e4m3:
    case DType::float8_e5m2:
    case DType::q8_0:
    case DType::q4_0:
    case DType::mxfp4:
      reject_type(dtype);
  }
}

/// The same for any float type, as a weight matrix may have.
template <class Body>
void with_float_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::float32:
      return body(float{});
    case DType::bfloat16:
      return body(bf16{});
    case DType::float16:
      return body(__half{});
    case DType::int32:
    case DType::float8_e4m3:
    case DType::float8_e5m2:
    case DType::q8_0:
    case DType::q4_0:
    case DType::mxfp4:
      reject_type(dtype);
  }
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

/// Calls `body` with a value of the activation type, and how many elements to move at once.
template <class Body>
void with_packs(DType dtype, bool is_packable, Body body) {
  with_type(dtype, [&](auto type) {
    if (is_packable) return body(type, Constant<8>());
    body(type, Constant<1>());
  });
}

// Elements.

/// These two take any float type, at run time.
BACKSPOOL_DEVICE float load(In from, int64_t i) {
  switch (from.dtype) {
    case DType::bfloat16:
      return float(from.as<bf16>()[i]);
    case DType::float16:
      return __half2float(from.as<__half>()[i]);
    case DType::float32:
      return from.as<float>()[i];
    case DType::int32:
    case DType::float8_e4m3:
    case DType::float8_e5m2:
    case DType::q8_0:
    case DType::q4_0:
    case DType::mxfp4:
      __builtin_unreachable();
  }
  __builtin_unreachable();
}

BACKSPOOL_DEVICE void store(Out to, int64_t i, float value) {
  switch (to.dtype) {
    case DType::bfloat16:
      to.as<bf16>()[i] = bf16(value);
      return;
    case DType::float16:
      to.as<__half>()[i] = __float2half(value);
      return;
    case DType::float32:
      to.as<float>()[i] = value;
      return;
    case DType::int32:
    case DType::float8_e4m3:
    case DType::float8_e5m2:
    case DType::q8_0:
    case DType::q4_0:
    case DType::mxfp4:
      __builtin_unreachable();
  }
}

BACKSPOOL_DEVICE void write(Target to, int64_t i, float value) {
  store(to, i, to.accumulate ? value + load(to, i) : value);
}

BACKSPOOL_DEVICE float from_pair(uint32_t pair, int which) {
  return __uint_as_float(which == 0 ? pair << 16 : pair & 0xffff0000U);
}

/// N neighbouring elements, which move in 16-byte accesses and stay narrow in registers.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  static constexpr bool kPaired = sizeof(T) == 2 && N > 1;
  std::conditional_t<kPaired, uint32_t[(N + 1) / 2], T[N]> words;

  BACKSPOOL_DEVICE static Pack at(const void* array, int64_t element) {
    return *reinterpret_cast<const Pack*>(static_cast<const T*>(array) + element);
  }
  BACKSPOOL_DEVICE static Pack of(const float (&values)[N]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < N; i += kPaired ? 2 : 1) {
      if constexpr (kPaired) {
        pack.words[i / 2] = pack_pair(values[i], values[i + 1]);
      } else {
        pack.words[i] = static_cast<T>(values[i]);
      }
    }
    return pack;
  }
  BACKSPOOL_DEVICE float operator[](int i) const {
    if constexpr (kPaired) {
      return from_pair(words[i / 2], i % 2);
    } else {
      return static_cast<float>(words[i]);
    }
  }
  BACKSPOOL_DEVICE void put(void* array, int64_t element) const {
    *reinterpret_cast<Pack*>(static_cast<T*>(array) + element) = *this;
  }
};

// Reductions. Every thread that takes part gets the result.

struct Add {
  template <class T>
  BACKSPOOL_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  BACKSPOOL_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  template <class T>
  BACKSPOOL_DEVICE T operator()(T a, T b) const {
    return a < b ? b : a;
  }
};

/// Over each group of `lanes` neighbours, a power of two.
template <class T, class Op = Add>
BACKSPOOL_DEVICE T warp_reduce(T value, Op op = {}, int lanes = kWarp) {
#pragma unroll
  for (int step = 1; step < lanes; step *= 2) value = op(value, shuffle_xor(value, step));
  return value;
}

/// Over the threads of a block that share threadIdx.y, which are whole warps. All of the block's
/// threads must call it.
template <class T, class Op = Add>
BACKSPOOL_DEVICE T row_reduce(T value, Op op = {}) {
  __shared__ T of_warp[kWarp];
  value = warp_reduce(value, op);
  const int warps = blockDim.x / kWarp;
  if (warps == 1) return value;
  T* row = of_warp + threadIdx.y * warps;
  if (threadIdx.x % kWarp == 0) row[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = row[0];
  for (int i = 1; i < warps; ++i) value = op(value, row[i]);
  __syncthreads();
  return value;
}

/// The sum of `mine` over the block's threads before this one, and in `total`, over all.
template <class T>
BACKSPOOL_DEVICE T exclusive_scan(T mine, T& total) {
  __shared__ T of_warp[1024 / kWarp];
  const int lane = threadIdx.x % kWarp;
  T through = mine;
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const T other = shuffle(through, (lane + kWarp - step) % kWarp);
    if (lane >= step) through += other;
  }
  if (lane == kWarp - 1) of_warp[threadIdx.x / kWarp] = through;
  __syncthreads();
  total = 0;
  for (int w = 0; w < blockDim.x / kWarp; ++w) {
    if (w == threadIdx.x / kWarp) through += total;
    total += of_warp[w];
  }
  __syncthreads();
  return through - mine;
}

/// True in the last of `blocks` blocks to get here, which can then read what all of them wrote.
BACKSPOOL_DEVICE bool is_last_block(unsigned* ticket, unsigned blocks) {
  __threadfence();
  __syncthreads();
  const bool is_last =
      __syncthreads_or(threadIdx.x == 0 && atomicInc(ticket, blocks - 1) == blocks - 1);
  if (is_last) __threadfence();
  return is_last;
}

/// An unsigned number that sorts as `value` does.
BACKSPOOL_DEVICE uint32_t sort_key(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);  // -0 becomes 0.
  return bits >> 31 ? ~bits : bits | 0x80000000U;
}

/// A value and its index in one number, whose maximum is the first of the largest values.
struct ArgMax {
  unsigned long long bits = 0;

  BACKSPOOL_DEVICE static ArgMax of(float value, int64_t index) {
    return {static_cast<unsigned long long>(sort_key(value)) << 32 | ~static_cast<uint32_t>(index)};
  }
  BACKSPOOL_DEVICE int32_t index() const { return ~static_cast<uint32_t>(bits); }
  BACKSPOOL_DEVICE void raise(ArgMax other) { bits = Max()(bits, other.bits); }
  BACKSPOOL_DEVICE ArgMax best_of_row() const { return {row_reduce(bits, Max())}; }
};

}  // namespace backspool::gpu
