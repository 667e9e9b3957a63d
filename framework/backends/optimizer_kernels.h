// The contracts of the kernels behind top-k gradients and Muon. The rules of kernels.h apply.
#pragma once

#include <cstdint>

#include "framework/core/dtype.h"
#include "framework/core/update_rules.h"

namespace backspool::kernel {

/// Adds to counts[bin] how many of x have a magnitude whose bits, less `prefix` and without the
/// lowest `shift`, are `bin`. Three of these find a kth largest magnitude: a radix select.
struct Histogram {
  static constexpr uint32_t kBins = 2048;
  const float* x = nullptr;
  uint64_t* counts = nullptr;
  int64_t count = 0;
  uint32_t prefix = 0, shift = 0;

  /// kBins or more for a magnitude that is not counted.
  BACKSPOOL_PORTABLE uint32_t bin_of(uint32_t bits) const {
    return ((bits & 0x7fffffffU) - prefix) >> shift;
  }
};

/// Moves each element of `held` whose magnitude is at least `threshold` to `out`, leaving 0. The
/// rest of `out` becomes 0.
struct Sparsify {
  float* held = nullptr;
  float* out = nullptr;
  int64_t count = 0;
  float threshold = 0;
};

/// Finds the elements of x that are not 0, in each run of `chunk`.
struct Compact {
  const float* x = nullptr;
  int32_t* counts = nullptr;  ///< Optional: how many each chunk has.
  /// Optional: chunk c's go to entries[starts[c]] and on, in order, with indices within the chunk.
  const int32_t* starts = nullptr;
  SparseEntry* entries = nullptr;
  int64_t count = 0, chunk = 0;
};

/// A dense rectangle of weights, and where it lies in a matrix of Muon's directions. As in
/// `Update`, nothing but `direction` changes if the norm is not finite, and the gradients, momentum
/// and weights are either all float32, or all bfloat16 with stochastic rounding.
struct MuonPatch {
  const UpdateScalars* scalars = nullptr;
  const float* squared_norm = nullptr;
  Out direction;  ///< Of the activations' type, with rows `stride` apart.
  int64_t rows = 0, columns = 0, stride = 0;
  uint32_t rounding_key = 0;

  /// Of element i of the dense rectangle.
  BACKSPOOL_PORTABLE uint32_t counter(int64_t i) const {
    return scalars->rounding_key + rounding_key + static_cast<uint32_t>(i);
  }
};

/// Nesterov's momentum. With g the clipped gradient, momentum += (1 - beta) (g - momentum), and
/// direction = g + beta (momentum - g). The direction is 0 if the norm is not finite.
struct MuonMomentum {
  MuonPatch patch;
  In grads;
  Out momentum;
  float beta = 0;
};

/// weights = (1 - rate * weight_decay) weights - rate * step_factor * direction, where
/// rate = rate_factor * scalars->learning_rate.
struct MuonStep {
  MuonPatch patch;
  Out weights;
  Out rounded;  ///< Optional: as in `Update`.
  float rate_factor = 1, step_factor = 1, weight_decay = 0;
};

/// Divides each row of the activations `x` by its Euclidean norm, or by `least` if that is more.
struct NormalizeRows {
  Out x;
  int64_t rows = 0, columns = 0;
  float least = 0;
};

}  // namespace backspool::kernel
