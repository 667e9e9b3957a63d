#pragma once

#include <cstdint>
#include <vector>

#include "framework/ops/ops.h"

namespace backspool {

/// The keys and values of the tokens seen so far, for `batch` sequences of equal length. That
/// length lives on the device, so one graph decodes every token; the caller keeps it within
/// `capacity`. A pass over fewer sequences uses the first ones.
class KvCache {
 public:
  KvCache(Device& device, DType dtype, int64_t layers, const AttentionShape& shape, int64_t batch,
          int64_t capacity);

  const LayerCache& layer(int64_t index) const { return layers_[index]; }
  /// int32 scalar: the position of the next token.
  const Tensor& start() const { return start_; }

  void advance(int64_t tokens);
  void clear();
  /// Copies the first sequence to all the others, so that one prefill serves many samples.
  void broadcast_first();

 private:
  Tensor start_;
  std::vector<LayerCache> layers_;
};

}  // namespace backspool
