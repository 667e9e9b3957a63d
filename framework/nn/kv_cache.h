#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "framework/ops/gated_delta.h"

namespace backspool {

/// What a rank keeps of each token.
///
/// A layer with a window needs only its latest pages. So the layers form groups that have one
/// window each, and a sequence lists pages for each group. Groups are about equally large, so that
/// any page can serve any of them. Most models have one group.
///
/// A page is a number of slots. Each holds the keys and values of one of the group's layers, or of
/// several if those are narrower than the model's widest.
///
/// A recurrent layer has no pages. A sequence holds one state, with a part for each such layer.
struct CacheShape {
  /// What a layer asks for.
  struct Need {
    int64_t window = 0;  ///< 0 for none.
    int64_t kv_heads = 0, head_size = 0;
    int64_t most_kv_heads = 0;      ///< On any rank, so that all form the same groups.
    std::optional<int64_t> lender;  ///< The earlier layer whose pages it uses.
    int64_t state_floats = 0;       ///< Only a recurrent layer has these, and nothing else.
  };
  struct Place {
    int64_t group = 0, slot = 0;
    int64_t offset = 0;  ///< Within the slot, in elements for each position.
    int64_t kv_heads = 0, head_size = 0;
    int64_t state_offset = 0;
  };

  CacheShape() = default;
  /// From the need of each of the model's layers, of which this rank has those `held`.
  CacheShape(const std::vector<Need>& needs, Range held, DType type);

  std::vector<int64_t> windows;  ///< Of each group, or 0 for none. All ranks have the same.
  std::vector<Place> layers;     ///< Empty places for those of other ranks.
  int64_t slots = 0;
  int64_t slot_width = 0;  ///< The elements of one position's keys.
  DType dtype = DType::float32;
  bool is_recurrent = false;  ///< On any rank.
  int64_t state_floats = 0;

  int64_t groups() const { return std::ssize(windows); }
  /// Of one position in one page.
  int64_t token_bytes() const { return 2 * slots * slot_width * size_of(dtype); }
};

/// The keys and values of tokens seen so far, in pages. A sequence lists the pages that hold its
/// positions, so it takes only as many as it needs, and sequences that begin alike can share some.
class KvCache {
 public:
  static constexpr int64_t kPageSize = 64;  ///< Positions: one tile of flash attention.

  KvCache(Device& device, const CacheShape& shape, int64_t pages, int64_t states = 0);

  /// One layer's part, for a pass over these sequences. Their table has the entries of one group
  /// after another, each of which finds its pages from its own group's first entry.
  LayerCache layer(int64_t index, const SequenceTable& sequences) const;
  /// The same for a recurrent layer, whose entries come after all the groups'.
  LayerStates states(int64_t index, const SequenceTable& sequences) const;
  void copy_page(int64_t from, int64_t to) const;
  void copy_state(int64_t from, int64_t to) const;

 private:
  std::vector<CacheShape::Place> layers_;
  int64_t groups_, pages_;
  int64_t page_stride_;  ///< The elements of one page's keys in one slot.
  Tensor all_;           ///< [2 * slots, pages * page_stride_]
  Tensor states_;        ///< [states, state_floats]
};

}  // namespace backspool
