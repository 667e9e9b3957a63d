// Our own kernels for NVIDIA's tensor cores.
#pragma once

#include "framework/backends/gpu/vendor.h"

namespace backspool::gpu {

// Matrix products for the cases in which they beat cuBLASLt. Each returns false for any other.

/// A few rows against a large matrix: decoding.
bool try_thin(Gpu& gpu, const kernel::Matmul& k);
bool try_thin(Gpu& gpu, const kernel::MlpUp& k);

/// Large products whose activation or softmax runs beside the tensor cores.
bool try_fused(Gpu& gpu, const kernel::MlpUp& k);
bool try_fused(Gpu& gpu, const kernel::MlpDownBackward& k);
bool try_fused(Gpu& gpu, const kernel::HeadLoss& k);

/// For bfloat16 heads of a multiple of 8 up to 128.
void attend_on_tensor_cores(Gpu& gpu, const AttentionProblem& p);
/// With `d.frequencies`, the head size must be a power of two, from 16 on.
void differentiate_on_tensor_cores(Gpu& gpu, const AttentionProblem& p,
                                   const AttentionGradients& d);

}  // namespace backspool::gpu
