// Whole jobs on language models, and the parts for networks of your own. docs/library.md says which
// of the names that it brings are stable.
#pragma once

#include "framework/autograd/recompute.h"  // IWYU pragma: export
#include "framework/autograd/tape.h"       // IWYU pragma: export
#include "framework/backends/devices.h"    // IWYU pragma: export
#include "framework/core/error.h"          // IWYU pragma: export
#include "framework/nn/layers.h"           // IWYU pragma: export
#include "optimizers/device_optimizer.h"   // IWYU pragma: export
#include "runs/evaluate.h"                 // IWYU pragma: export
#include "runs/export.h"                   // IWYU pragma: export
#include "runs/model.h"                    // IWYU pragma: export
#include "runs/sweep.h"                    // IWYU pragma: export
#include "runs/train.h"                    // IWYU pragma: export
