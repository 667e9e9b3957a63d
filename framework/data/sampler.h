#pragma once

#include <cstdint>

namespace backspool {

/// Says where each training sequence starts. It has no state, so a run resumes anywhere, and any
/// process can find any sequence. Each pass visits its windows once, shuffled, from a new offset.
class Sampler {
 public:
  /// A window is `length` inputs and one more token, so `tokens` is more than `length`.
  Sampler(int64_t tokens, int64_t length, uint64_t key);
  /// Each pass is a new order of the numbers below `count`.
  static Sampler of_items(int64_t count, uint64_t key) { return {count + 1, 1, key}; }

  /// `sequence` counts from the start of the run.
  int64_t start_of(int64_t sequence) const;

 private:
  int64_t length_, windows_, offsets_;
  uint64_t key_;
};

}  // namespace backspool
