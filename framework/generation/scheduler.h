// Continuous batching. Each step is one pass of the model over whatever is ready: a token from each
// sequence that is decoding, and chunks of prompts to prefill. Sequences join and leave between
// steps.
#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "framework/generation/page_table.h"
#include "framework/generation/runner.h"
#include "framework/generation/sequence.h"
#include "framework/generation/state_table.h"

namespace backspool {

struct SchedulerLimits {
  int64_t sequences = 256;   ///< That run at once. Others wait.
  int64_t context = 0;       ///< 0 is the model's, or what the cache holds if that is less.
  int64_t cache_tokens = 0;  ///< 0 is what the sequences could fill, as far as memory is free.
  /// Divides the model's own logits. Unlike a request's temperature, it shows in the logprobs.
  float temperature = 1;
};

struct SchedulerStats {
  int64_t running = 0, waiting = 0;  ///< Sequences: a request has one for each sample.
  int64_t pages = 0, free_pages = 0;
  // Since the start.
  int64_t steps = 0, drawn_tokens = 0;
  int64_t prompt_tokens = 0, cached_tokens = 0;  ///< Computed, and found in the cache.
  int64_t preemptions = 0, draft_tokens = 0, accepted_tokens = 0;
};

/// One thread uses it at a time. All ranks of the model make the same calls, in the same order.
class Scheduler {
 public:
  Scheduler(const LanguageModel& model, const SchedulerLimits& limits);

  /// Returns the request's number. Refuses what `GenerationRequest::check` does.
  int64_t submit(GenerationRequest request);
  /// Drops one sample, or all of a request's. They have no more updates.
  void cancel(int64_t request, std::optional<int64_t> sample = {});
  /// A GPU draws the next tokens while the caller handles these, so a step may have no updates.
  /// A pass that fails, as for want of memory, fails only its own samples. It throws if nothing can
  /// go on: among ranks, which are then out of step, or if the device itself has failed.
  std::vector<SampleUpdate> step();

  bool is_idle() const { return running_.empty() && waiting_.empty() && updates_.empty(); }
  int64_t context() const { return context_; }
  SchedulerStats stats() const;

 private:
  using Shared = std::shared_ptr<Sequence>;
  /// A pass, and the sequence of each of its segments.
  struct Batch {
    std::vector<Segment> segments;
    std::vector<Shared> sequences;
    int64_t spare_tokens = 0, spare_rows = 0;
    Runner::Results results;
  };

  Batch plan();
  /// Adds the sequence's next tokens, as far as the batch has room for them.
  void add(Batch& batch, const Shared& sequence);
  void admit_waiting(Batch& batch);
  /// Whether a running sequence is about to compute much of what this one would.
  bool should_wait(const Sequence& sequence, int64_t cached) const;
  /// Where other prompts are likely to part from this one. `known` is how much of it has pages.
  void plan_snapshots(Sequence& sequence, int64_t known) const;
  void leave_snapshot(Sequence& sequence);
  /// Frees its pages. What they held is recomputed when it runs again, unless it is still cached.
  void preempt(size_t index);
  void fill_masks(const Batch& batch);
  void collect(const Batch& batch);
  void abandon(const Batch& batch, const std::exception_ptr& failure);
  void release(Sequence& sequence);

  const LanguageModel& model_;
  SchedulerLimits limits_;
  StateTable states_;  ///< It has no slots unless the model is recurrent.
  PageTable pages_;
  int64_t context_;
  Runner runner_;
  std::vector<Shared> running_;  ///< The oldest first.
  std::deque<Shared> waiting_;
  std::optional<Batch> in_flight_;
  std::vector<SampleUpdate> updates_;
  SchedulerStats stats_;
  int64_t submitted_ = 0;
};

}  // namespace backspool
