// The part of a block that works on each position alone.
#pragma once

#include <memory>

#include "models/layers/parts.h"

namespace backspool {

/// A block's part of `Recompute`.
struct Drops {
  bool norms = false, mlp = false;
  bool result = false;  ///< No one reads it, as when the block runs again for backward.
};

class FeedForward {
 public:
  virtual ~FeedForward() = default;

  /// From the stream and its norm.
  virtual Delta operator()(const SumAndNorm& x, const Pass& pass, Drops drops) const = 0;
  /// The one that its `Delta` has, if any.
  virtual Tensor output_bias() const = 0;
};

/// Each kind has a file in this folder, and makes the feed-forward of the spec's layer `index`.
std::unique_ptr<FeedForward> make_mlp(const Module& block, const DecoderSpec& spec, int64_t index);
std::unique_ptr<FeedForward> make_experts(const Module& block, const DecoderSpec& spec,
                                          int64_t index, const ExpertsSpec& own);

}  // namespace backspool
