// Passes over groups of sequences that begin alike, such as a pair or the replies to one prompt.
#pragma once

#include <span>

#include "framework/data/examples.h"
#include "framework/engine/objective.h"

namespace backspool {

/// Some groups in one row. What a group's sequences have in common is there once, so it costs one
/// pass through every matrix, and only attention sees each sequence whole.
class GroupBatch {
 public:
  GroupBatch(Device& device, std::span<const Examples> groups, int64_t first_sequence);

  /// Of the tokens that count, and then of any padding. There is no dropout. The head is linear,
  /// so the temperature divides these in place of the logits.
  Tensor hidden_states(const LanguageModel& model, Recompute recompute = {},
                       float temperature = 1) const;
  Tensor log_probabilities(const LanguageModel& model, Recompute recompute = {},
                           float temperature = 1) const;
  const Tensor& targets() const { return targets_; }

  /// The numbers of its sequences, among those of all the batches.
  Range sequences() const { return Range{0, std::ssize(tokens_)}.shifted(first_sequence_); }
  /// Where one's counted tokens are among the targets.
  Range tokens_of(int64_t sequence) const { return tokens_[sequence - first_sequence_]; }

 private:
  int64_t first_sequence_;
  std::vector<Range> tokens_;
  Tensor ids_, picked_, targets_;
  Packing packing_;
};

/// The sum of slopes * x. Backward from it gives `x` those slopes as its gradient.
Tensor with_slopes(const Tensor& x, std::span<const float> slopes);

/// Calls `use` with the groups in their order, in batches of at most `places` tokens, counting each
/// sequence whole. Only a group that is larger than that is split.
void for_each_batch(Device& device, std::span<const Examples> groups, int64_t places,
                    const std::function<void(const GroupBatch&)>& use);

/// The same on a tape, for this rank's part of an update. Backward starts from what `use` returns.
void backpropagate_batches(const LanguageModel& model, std::span<const Examples> groups,
                           int64_t places, Gradient& gradient,
                           const std::function<Tensor(const GroupBatch&)>& use);

/// The tokens that go in, counting each sequence whole.
int64_t places_in(std::span<const Examples> groups);

/// Which of `count` items update `iter` takes. Each epoch has every item once, in a new order, and
/// its last update may have fewer than `per_update`.
std::vector<int64_t> items_of_update(int64_t count, uint64_t key, int64_t per_update, int64_t iter);

}  // namespace backspool
