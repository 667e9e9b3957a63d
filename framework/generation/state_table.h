// Who holds each slot of recurrent state, and which tokens the free ones have taken in.
//
// Unlike pages, a state cannot be cut back to a prefix. So a prompt can start only where an earlier
// sequence has left a snapshot. A slot that nobody holds keeps its snapshot until it is needed, and
// the one that has been unused longest goes first.
#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <vector>

namespace backspool {

/// Slots count from 1. Slot 0 is left for a batch's padding.
class StateTable {
 public:
  struct Snapshot {
    int32_t slot = 0;
    int64_t length = 0;
  };

  explicit StateTable(int64_t slots);

  int64_t slots() const { return slots_; }
  int64_t free_slots() const { return std::ssize(free_); }

  /// The longest that is of a start of `tokens`, if any is. That counts as a use of it.
  Snapshot find(std::span<const int32_t> tokens, int32_t adapter);
  /// One must be free.
  int32_t take();
  /// Frees a slot, as a snapshot of `tokens` unless there are none.
  void release(int32_t slot, std::span<const int32_t> tokens = {}, int32_t adapter = 0);

 private:
  struct Free {
    int32_t slot;
    std::vector<int32_t> tokens;
    int32_t adapter = 0;
  };

  int64_t slots_;
  std::list<Free> free_;  ///< The next to be taken comes first.
};

}  // namespace backspool
