// `linear` and `mlp` for matrices whose products are in FP8. Those two have checked the inputs.
#pragma once

#include "framework/ops/ops.h"

namespace backspool::ops {

Tensor float8_linear(const Tensor& x, const Matrix& weight, const Tensor& bias);
Tensor float8_mlp(const Tensor& x, const MlpWeights& weights, Activation activation,
                  bool recomputes);

}  // namespace backspool::ops
