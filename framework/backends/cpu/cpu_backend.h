#pragma once

#include "framework/backends/backend.h"

namespace backspool::cpu {

/// The host's cores as a device. Kernels run at once, on OpenMP's current number of threads.
Backend& backend();

}  // namespace backspool::cpu
