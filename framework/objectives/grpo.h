// Group relative policy optimization (Shao and others, 2024), with one update for each draw, and
// the mean over tokens of DAPO (Yu and others, 2025).
//
// A reply's advantage is its reward less its group's mean, over the group's deviation. The loss is
// the mean over all drawn tokens of -advantage * log-probability. The policy that drew them is the
// one that learns, so the importance ratio is 1, and there is nothing to clip.
#pragma once

#include "framework/objectives/replies.h"

namespace backspool {

class Grpo final : public Objective {
 public:
  struct Terms {
    float temperature = 1;  ///< At which the replies are drawn.
    double kl_beta = 0;     ///< Of the divergence from the reference, which is added.
    std::shared_ptr<const LanguageModel> reference;
  };

  Grpo(const LanguageModel& model, std::unique_ptr<ReplySource> replies, const Batching& batching,
       Terms terms)
      : model_(model),
        replies_(std::move(replies)),
        batching_(batching),
        terms_(std::move(terms)) {}

  UpdateReport add_gradient(int64_t iter, Gradient& gradient) override;
  /// Only of the held-out prompts. Its loss is minus their mean reward.
  Estimate estimate(bool is_held_out, int64_t count) override;

 private:
  struct Share;

  /// Adds the batch's part of the loss to the gradient's, and returns what backward starts from.
  Tensor loss(const GroupBatch& batch, Share& own, const Gradient& gradient) const;

  const LanguageModel& model_;
  std::unique_ptr<ReplySource> replies_;
  Batching batching_;
  Terms terms_;
};

}  // namespace backspool
