// For the few headers whose functions compile into GPU kernels as well as host code.
#pragma once

#include <cstdint>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define BACKSPOOL_PORTABLE __host__ __device__ inline
#else
#define BACKSPOOL_PORTABLE inline
#endif

namespace backspool {

BACKSPOOL_PORTABLE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
BACKSPOOL_PORTABLE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace backspool
