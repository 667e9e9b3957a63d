// One sample of a request, from its prompt to its end: its tokens, and how the next is drawn.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <unordered_map>

#include "framework/backends/generation_kernels.h"
#include "framework/generation/constraint.h"
#include "framework/generation/page_table.h"
#include "framework/generation/request.h"

namespace backspool {

class Sequence {
 public:
  Sequence(std::shared_ptr<const GenerationRequest> request, int64_t number, int64_t sample)
      : request_(std::move(request)), number_(number), sample_(sample) {}

  const GenerationRequest& request() const { return *request_; }
  SampleUpdate blank_update() const { return {.request = number_, .sample = sample_}; }
  /// Readies it to run. If it has outgrown the context, it keeps only its latest half.
  void begin(int64_t vocab_size, int64_t context);

  /// The prompt and what has been drawn.
  const std::vector<int32_t>& tokens() const { return tokens_; }
  const std::vector<kernel::Adjustment>& adjustments() const { return adjustments_; }
  /// How many more tokens may be drawn.
  int64_t room() const { return request_->max_new_tokens - drawn_; }
  /// How many of the tokens the model must see. The last is needed only to draw another.
  int64_t needed() const { return std::ssize(tokens_) - (room() > 0 ? 0 : 1); }
  /// The first position whose logits are still wanted.
  int64_t first_wanted() const;

  /// What to do with the logits at a position. One past the known tokens follows tokens that are
  /// drafted, or still on the device.
  kernel::Draw draw_at(int64_t position) const;
  /// Takes the result for `first_wanted()`.
  void take(ScoredToken token, SampleUpdate& update);

  /// Under a constraint: fills a mask for the next token, and one more after each token of the
  /// draft. If that fails, so does the sample, at its next `take`.
  void fill_masks(std::span<const int32_t> draft, std::span<int32_t> masks) noexcept;

  /// For speculative decoding: at most `most` tokens that may come next, or none.
  std::vector<int32_t> propose_draft(int64_t most) const;
  void record_draft(bool was_any_accepted);

  // The scheduler's part.
  PageTable::BlockTable blocks;
  int64_t computed = 0;  ///< How many positions the cache has, or will once the device catches up.
  int64_t prefill_length = 0;   ///< How many tokens it needed when it was admitted.
  int64_t cached = -1;          ///< How many it found in the cache the first time.
  int32_t state = 0;            ///< Its slot, while it runs in a recurrent model.
  std::set<int64_t> snapshots;  ///< The lengths at which its prefill will stop to leave one.
  int32_t row = 0;              ///< Of its draw in the latest pass.
  bool is_done = false;

 private:
  bool is_scoring() const;
  kernel::Adjustment& adjustment(int32_t token);

  std::shared_ptr<const GenerationRequest> request_;
  int64_t number_, sample_;
  std::vector<int32_t> tokens_;
  int64_t drawn_ = 0, scored_ = 0, rejected_drafts_ = 0;
  int32_t classes_ = 0, drawable_ = 0;
  std::vector<kernel::Adjustment> adjustments_;
  std::unordered_map<int32_t, size_t> adjustment_of_;
  std::unique_ptr<Matcher> matcher_;
  std::vector<int32_t> unmatched_;  ///< Drawn since the last mask.
  /// Where a mask allows nothing. So ends a reply that has no stop token.
  struct DeadEnd {
    int64_t drawn;
    bool is_complete;
  };
  std::optional<DeadEnd> dead_end_;
  std::exception_ptr failure_;
};

}  // namespace backspool
