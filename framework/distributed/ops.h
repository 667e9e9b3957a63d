// Tensor parallelism is these two ops, Megatron's f and g, at the two ends of each split layer.
#pragma once

#include "framework/distributed/mesh.h"

namespace backspool {

/// `x`, which is the same on every rank, as the input of their parts. Backward sums its gradients.
Tensor fan_out(const Tensor& x, const Group& group);

/// The sum of each rank's part. Every part's gradient is the sum's.
Tensor sum_over(Tensor part, const Group& group);

}  // namespace backspool
