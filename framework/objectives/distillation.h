// Distillation: a student learns its teacher's whole distribution of each next token.
//
// On given text, the loss is T^2 KL(teacher || student) at a temperature T (Hinton and others,
// 2015). On replies that the student writes, it is T^2 KL(student || teacher) (Agarwal and others,
// 2024). Either is a mean over the tokens that count.
#pragma once

#include "framework/engine/next_token.h"
#include "framework/objectives/replies.h"

namespace backspool {

struct Teacher {
  std::shared_ptr<const LanguageModel> model;
  float temperature = 1;
  float sft_weight = 0;  ///< Of the student's cross-entropy, which is added.
};

/// It reads rows as `NextToken` does, and only its loss differs.
class TextDistillation final : public NextToken {
 public:
  TextDistillation(const LanguageModel& student, Rows data, const Batching& batching,
                   Samples samples, Teacher teacher)
      : NextToken(student, std::move(data), batching, std::move(samples)),
        teacher_(std::move(teacher)) {}

 private:
  Tensor loss(Tensor hidden, const Batch& batch) const override;
  Tensor token_losses(Tensor hidden, const Batch& batch) const override;
  RowLosses compare(Tensor hidden, const Batch& batch) const;

  Teacher teacher_;
};

class ReplyDistillation final : public Objective {
 public:
  ReplyDistillation(const LanguageModel& student, std::unique_ptr<ReplySource> replies,
                    const Batching& batching, Teacher teacher)
      : student_(student),
        replies_(std::move(replies)),
        batching_(batching),
        teacher_(std::move(teacher)) {}

  UpdateReport add_gradient(int64_t iter, Gradient& gradient) override;
  /// Only of the held-out prompts.
  Estimate estimate(bool is_held_out, int64_t count) override;

 private:
  std::vector<Examples> own_share(const std::vector<ReplyGroup>& drawn) const;
  /// The batch's part of the mean over so many `tokens`.
  Tensor loss(const GroupBatch& batch, int64_t tokens, Recompute recompute) const;

  const LanguageModel& student_;
  std::unique_ptr<ReplySource> replies_;
  Batching batching_;
  Teacher teacher_;
};

}  // namespace backspool
