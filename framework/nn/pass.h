#pragma once

#include <algorithm>
#include <cstdint>

#include "framework/nn/adaptation.h"
#include "framework/nn/kv_cache.h"

namespace backspool {

/// What a training pass drops, and makes again in backward. Each is a number of blocks, counted
/// from a stage's first: backward comes to those last, when memory is plentiful. No result changes.
struct Recompute {
  int64_t norms = 0;   ///< Their norms' outputs, which cost next to nothing.
  int64_t mlps = 0;    ///< Their MLP's hidden layer: half of their memory, for one product.
  int64_t blocks = 0;  ///< All but their input.

  static Recompute everything() { return {.blocks = INT64_MAX}; }
  /// The settings in order, from nothing at 0 to everything at `last_notch`. The cheapest go first.
  static Recompute at(int64_t notch, int64_t layers) {
    const auto part = [&](int64_t n) { return std::clamp<int64_t>(notch - n * layers, 0, layers); };
    return {part(0), part(1), part(2)};
  }
  static int64_t last_notch(int64_t layers) { return 3 * layers; }
  explicit operator bool() const { return norms > 0 || mlps > 0 || blocks > 0; }
};

/// Where a training pass tells how its routers load the experts. See `kernel::Balance`.
struct Balancing {
  Tensor loads;  ///< float32 [layers, 2, experts]. Absent: it does not.
  Tensor real;   ///< int32, for each token: 0 for padding. Optional.
  Tensor pull;   ///< float32 [experts], which must be filled before backward.
};

/// What sets one forward pass apart from another. The default is evaluation.
struct Pass {
  Tensor dropout_keys;  ///< int32 [batch]: a random key for each sequence. Absent: no dropout.
  Recompute recompute;
  /// The ids are one row of `sequences`, which follow those in the cache and are appended to it.
  /// `packing` then has only their positions.
  const KvCache* cache = nullptr;
  SequenceTable sequences;
  Tensor picked;  ///< int32 [1, count]: the tokens whose hidden states are wanted. Absent: all.
  Packing packing;
  AdapterChoice adapters;
  bool is_training = false;  ///< Only then are products in FP8, where the store has asked for that.
  Balancing balance;
};

}  // namespace backspool
