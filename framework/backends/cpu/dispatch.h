#pragma once

#include <string>

#include "framework/backends/kernels.h"

namespace backspool::cpu {

/// Runs a kernel with the widest vector instructions that this processor has. BACKSPOOL_SIMD, set
/// to a name such as "avx2" or "none", narrows the choice.
void run_kernel(const kernel::Any& kernel);

/// The name of those instructions. Both throw an InputError for an unknown BACKSPOOL_SIMD.
std::string instruction_set();

}  // namespace backspool::cpu
