#pragma once

#include <string>

#include "framework/backends/kernels.h"

namespace backspool::cpu {

/// Runs a kernel with the widest vector instructions that this processor has. BACKSPOOL_SIMD, set
/// to "avx2" or "none", narrows the choice.
void run_kernel(const kernel::Any& kernel);

/// The name of those instructions. Both throw an InputError for any other BACKSPOOL_SIMD.
std::string instruction_set();

}  // namespace backspool::cpu
