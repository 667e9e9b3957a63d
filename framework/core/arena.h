#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <utility>

namespace backspool {

/// Hands out blocks from large slabs, best fit first, and merges free neighbours. It keeps its
/// slabs, so work that repeats stops asking the system for memory after its first round.
class Arena {
 public:
  static constexpr int64_t kAlignment = 256;

  struct Source {
    std::function<void*(int64_t bytes)> acquire;  ///< Returns null when there is no room.
    std::function<void(void* slab, int64_t bytes)> release;
  };

  explicit Arena(Source source) : source_(std::move(source)) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  /// Returns null when the source has no room.
  void* allocate(int64_t bytes);
  void free(void* pointer);
  /// Gives the slabs that are wholly free back to the source.
  void trim();

  /// Whether `allocate` can do without a new slab.
  bool has_room(int64_t bytes) const;
  int64_t bytes_in_use() const { return in_use_; }
  int64_t bytes_free() const { return held_ - in_use_; }

 private:
  struct Block {
    int64_t bytes;
    std::byte* slab;
    bool free;
  };

  Source source_;
  std::map<std::byte*, Block> blocks_;
  std::set<std::pair<int64_t, std::byte*>> free_by_size_;
  int64_t held_ = 0, in_use_ = 0;
};

}  // namespace backspool
