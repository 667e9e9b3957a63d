#pragma once

#include "framework/backends/kernels.h"

namespace backspool::cpu {

/// The token that `kernel::Sample` draws for one row.
int32_t draw_token(const kernel::Sample& k, int64_t row);

}  // namespace backspool::cpu
