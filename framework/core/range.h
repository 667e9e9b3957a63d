#pragma once

#include <algorithm>
#include <cstdint>

namespace backspool {

/// The numbers from `first` up to but not including `end`.
struct Range {
  int64_t first = 0, end = 0;

  static constexpr Range everything() { return {0, INT64_MAX / 2}; }
  int64_t count() const { return end - first; }
  bool contains(int64_t number) const { return number >= first && number < end; }
  Range shifted(int64_t by) const { return {first + by, end + by}; }
  Range scaled(int64_t by) const { return {first * by, end * by}; }
  /// Empty if they do not overlap.
  Range within(Range other) const {
    const int64_t start = std::max(first, other.first);
    return {start, std::max(start, std::min(end, other.end))};
  }
  /// One of `parts` shares that differ by at most one.
  Range share(int64_t index, int64_t parts) const {
    return {first + count() * index / parts, first + count() * (index + 1) / parts};
  }
  bool operator==(const Range&) const = default;
};

}  // namespace backspool
