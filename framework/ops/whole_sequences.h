// A row may hold the common start of some sequences once. An op that mixes positions needs each
// sequence whole, so it goes between these two.
#pragma once

#include "framework/ops/ops.h"

namespace backspool::ops {

/// From [1, tokens, columns] to [1, places, columns], as `packing.unshared` says.
Tensor to_whole_sequences(const Tensor& x, const Packing& packing);
/// And back. Each token takes what is at its first place.
Tensor to_shared_row(const Tensor& x, const Packing& packing);

}  // namespace backspool::ops
