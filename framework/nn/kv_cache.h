#pragma once

#include <cstdint>

#include "framework/ops/ops.h"

namespace backspool {

/// What a rank keeps of each token.
struct CacheShape {
  int64_t layers = 0;
  AttentionShape attention;
  DType dtype = DType::float32;

  int64_t token_bytes() const { return 2 * layers * attention.kv_width() * size_of(dtype); }
};

/// The keys and values of tokens seen so far, in pages. A sequence lists the pages that hold its
/// positions, so it takes only as many as it needs, and sequences that begin alike can share some.
class KvCache {
 public:
  static constexpr int64_t kPageSize = 64;  ///< Positions: one tile of flash attention.

  KvCache(Device& device, const CacheShape& shape, int64_t pages);

  /// One layer's part, for a pass over these sequences.
  LayerCache layer(int64_t index, const SequenceTable& sequences) const;
  void copy_page(int64_t from, int64_t to) const;

 private:
  Shape pages_;  ///< Of one layer's keys.
  Tensor all_;   ///< [2 * layers, the elements of `pages_`]
};

}  // namespace backspool
