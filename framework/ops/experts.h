// A mixture of experts: each token goes through the few MLPs that its router's logits choose.
#pragma once

#include "framework/ops/ops.h"

namespace backspool {

struct Router {
  int64_t used = 0;         ///< How many experts a token chooses.
  bool normalizes = false;  ///< Whether their weights are made to add up to 1.
  Range held;               ///< The experts that this rank has. The others add nothing.
  Tensor scales;            ///< [experts]: a further factor of each one's weight. Optional.
};

/// One layer's part in the load-balancing loss (see `kernel::Balance`). Each is optional.
struct RouterLoad {
  Tensor real;  ///< int32, for each token: 0 for padding.
  Tensor sums;  ///< float32 [2, experts], which forward writes.
  Tensor pull;  ///< float32 [experts], which backward reads.
};

/// The weighted sum of the chosen experts' outputs. `logits` has a column for each expert. The
/// weights and biases of the held ones lie one after another. No token is dropped.
Tensor experts(const Tensor& x, const Tensor& logits, const Router& router, MlpWeights weights,
               Activation activation, bool recomputes = false, const RouterLoad& load = {});

}  // namespace backspool
