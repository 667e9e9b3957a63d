// The part of a block that moves information between positions.
#pragma once

#include <map>
#include <memory>

#include "models/layers/parts.h"

namespace backspool {

/// Within one pass: the projected keys and values of each layer whose own later layers use.
using LentKeys = std::map<int64_t, Tensor>;

class Mixer {
 public:
  virtual ~Mixer() = default;

  /// From the normalised stream. The result has only the pass's picked rows.
  virtual Delta operator()(const Tensor& x, const Pass& pass, LentKeys& lent) const = 0;
  /// What generation keeps for it.
  virtual CacheShape::Need cache_need() const = 0;
  /// Of forward and backward in sequences of `length`, beyond the products with its weights.
  virtual double mixing_flops_per_token(int64_t length) const = 0;
};

/// Each kind has a file in this folder, and makes the mixer of the spec's layer `index`.
std::unique_ptr<Mixer> make_attention(const Module& block, const DecoderSpec& spec, int64_t index);
std::unique_ptr<Mixer> make_delta_net(const Module& block, const DecoderSpec& spec, int64_t index,
                                      const DeltaShape& shape);

}  // namespace backspool
