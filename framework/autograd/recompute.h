#pragma once

#include <functional>
#include <vector>

#include "framework/core/tensor.h"

namespace backspool {

/// Returns `forward()`, but keeps none of its activations: backward calls it again. `forward` must
/// capture its inputs by value and give the same result each time.
std::vector<Tensor> recompute(std::function<std::vector<Tensor>()> forward);

}  // namespace backspool
