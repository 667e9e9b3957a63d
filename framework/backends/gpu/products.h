// Our own matrix products, for the cases in which they beat the vendor's. Each returns false,
// having done nothing, for any other.
#pragma once

#include "framework/backends/gpu/gpu.h"

namespace backspool::gpu {

/// A few rows against a large matrix: decoding.
bool try_thin(Gpu& gpu, const kernel::Matmul& k);
bool try_thin(Gpu& gpu, const kernel::MlpUp& k);

/// Large products whose activation runs beside the tensor cores.
bool try_fused(Gpu& gpu, const kernel::MlpUp& k);
bool try_fused(Gpu& gpu, const kernel::MlpDownBackward& k);

}  // namespace backspool::gpu
