#pragma once

#include <cstdint>

namespace backspool {

/// Says where each training sequence starts. It has no state, so a run resumes anywhere, and any
/// process can find any sequence. Each pass visits its windows once, shuffled, from a new offset.
class Sampler {
 public:
  /// A window is `length` inputs and one more token, so `tokens` is more than `length`.
  Sampler(int64_t tokens, int64_t length, uint64_t key);

  /// `sequence` counts from the start of the run.
  int64_t start_of(int64_t sequence) const;

 private:
  int64_t length_, windows_, offsets_;
  uint64_t key_;
};

}  // namespace backspool
