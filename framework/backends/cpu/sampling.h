#pragma once

#include "framework/backends/kernels.h"

namespace backspool::cpu {

/// Does one row of `kernel::Sample`, given its largest logit and log(sum of exp(logit - top)).
void draw_row(const kernel::Sample& k, int64_t row, float top, float log_total);

}  // namespace backspool::cpu
