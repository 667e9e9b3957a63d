#pragma once

#include "runs/training/plan.h"

namespace backspool {

/// Refuses a run whose checkpoints would not fit on its disk.
void check_disk(const Plan& plan);

}  // namespace backspool
