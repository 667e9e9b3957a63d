// How the blocks of a persistent kernel take their jobs. Each takes the next from a counter, in the
// order of `Assignment` and for its reasons: heads go in sections, and within a section the first
// job of every head comes before the second of any.
#pragma once

#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu::flash {

class JobQueue {
 public:
  struct Ticket {
    int head;   ///< Among those of all sequences.
    int index;  ///< Among that head's jobs. It is negative if no job is left.
  };

  JobQueue(const Gpu& gpu, int64_t heads, int64_t jobs_per_head, int64_t sections)
      : taken_(gpu.tickets),
        heads_(heads),
        jobs_per_head_(jobs_per_head),
        heads_per_section_(ceil_div(heads, sections)),
        blocks_(std::min<int64_t>(gpu.multiprocessors, heads * jobs_per_head)) {}

  unsigned blocks() const { return blocks_; }

  /// One thread of each block calls this until no job is left, which brings the counter back to 0.
  BACKSPOOL_DEVICE Ticket take() const {
    const unsigned jobs = heads_ * jobs_per_head_, number = atomicInc(taken_, jobs + blocks_ - 1);
    if (number >= jobs) return {0, -1};
    // The short section is the first, because the last must be large enough to end evenly.
    const unsigned after = (jobs - 1 - number) / (heads_per_section_ * jobs_per_head_);
    const unsigned end = heads_ - after * heads_per_section_, count = min(heads_per_section_, end);
    const unsigned within = number - (end - count) * jobs_per_head_;
    return {int(end - count + within % count), int(within / count)};
  }

 private:
  unsigned* taken_;
  unsigned heads_, jobs_per_head_, heads_per_section_, blocks_;
};

}  // namespace backspool::gpu::flash
