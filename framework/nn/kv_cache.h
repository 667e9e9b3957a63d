#pragma once

#include <cstdint>
#include <vector>

#include "framework/ops/ops.h"

namespace backspool {

/// What a rank keeps of each token.
///
/// A layer with a window needs only its latest pages. So the layers form groups that have one
/// window each, and a sequence lists pages for each group. Groups are about equally large, so that
/// any page can serve any of them. Most models have one group.
struct CacheShape {
  struct Place {
    int64_t group, slot;  ///< A page has a slot for each layer of a group.
  };

  CacheShape() = default;
  /// From the window of each of the model's layers, of which this rank has those `held`.
  CacheShape(const std::vector<int64_t>& layer_windows, Range held, const AttentionShape& heads,
             DType type);

  std::vector<int64_t> windows;  ///< Of each group, or 0 for none. All ranks have the same.
  std::vector<Place> layers;     ///< This rank's.
  int64_t slots = 0;
  AttentionShape attention;
  DType dtype = DType::float32;

  int64_t groups() const { return std::ssize(windows); }
  /// Of one position in one page.
  int64_t token_bytes() const { return 2 * slots * attention.kv_width() * size_of(dtype); }
};

/// The keys and values of tokens seen so far, in pages. A sequence lists the pages that hold its
/// positions, so it takes only as many as it needs, and sequences that begin alike can share some.
class KvCache {
 public:
  static constexpr int64_t kPageSize = 64;  ///< Positions: one tile of flash attention.

  KvCache(Device& device, const CacheShape& shape, int64_t pages);

  /// One layer's part, for a pass over these sequences. Their table has the entries of one group
  /// after another, each of which finds its pages from its own group's first entry.
  LayerCache layer(int64_t index, const SequenceTable& sequences) const;
  void copy_page(int64_t from, int64_t to) const;

 private:
  std::vector<CacheShape::Place> layers_;
  Shape pages_;  ///< Of one layer's keys.
  Tensor all_;   ///< [2 * slots, the elements of `pages_`]
};

}  // namespace backspool
