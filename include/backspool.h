// All that a program needs to build and train a network of its own.
#pragma once

#include "framework/autograd/recompute.h"  // IWYU pragma: export
#include "framework/autograd/tape.h"       // IWYU pragma: export
#include "framework/backends/devices.h"    // IWYU pragma: export
#include "framework/core/error.h"          // IWYU pragma: export
#include "framework/nn/layers.h"           // IWYU pragma: export
#include "optimizers/device_optimizer.h"   // IWYU pragma: export
