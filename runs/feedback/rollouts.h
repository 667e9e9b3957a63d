// Draws replies from a model that is being trained, and rewards them.
#pragma once

#include "framework/core/reporting.h"
#include "framework/objectives/replies.h"
#include "runs/feedback/prompts.h"
#include "runs/feedback/reward.h"
#include "runs/generating/text_generator.h"

namespace backspool {

/// Runs the requests to their ends. With `progress`, it counts replies and may stop.
std::vector<ReplyGroup> draw_replies(TextGenerator& generator,
                                     std::vector<GenerationRequest> requests,
                                     Progress* progress = nullptr);

/// Each group has the replies to the prompt at its place.
void reward_replies(Reward& reward, const std::vector<const PromptRecord*>& prompts,
                    std::vector<ReplyGroup>& groups);

class Rollouts final : public ReplySource {
 public:
  struct Drawing {
    int64_t prompts = 0, replies = 0;  ///< In an update, and to each.
    float temperature = 1;
    uint64_t seed = 0;
  };

  /// The reward and the tokenizer are optional.
  Rollouts(const LanguageModel& model, std::shared_ptr<const Tokenizer> tokenizer,
           std::shared_ptr<const PromptSplits> prompts, const Drawing& drawing,
           std::unique_ptr<Reward> reward);

  std::vector<ReplyGroup> draw(int64_t iter) override;
  UpdateReport report(int64_t iter, const std::vector<ReplyGroup>& groups) const override;
  std::vector<ReplyGroup> draw_held_out(int64_t count) override;

 private:
  /// Each rank draws for its share of the prompts. No draw depends on which rank that is.
  std::vector<ReplyGroup> draw_for(const std::vector<const PromptRecord*>& prompts, int64_t replies,
                                   bool is_greedy, uint64_t key, Progress* progress = nullptr);
  /// For one draw, so no prefix outlasts an update, and training may have the cache's memory.
  std::unique_ptr<TextGenerator> make_generator(float temperature);

  const LanguageModel& model_;
  std::shared_ptr<const Tokenizer> tokenizer_;
  std::shared_ptr<const PromptSplits> prompts_;
  Drawing drawing_;
  std::unique_ptr<Reward> reward_;
  SchedulerLimits limits_;
  std::vector<Metric> parts_;  ///< Of the latest draw.
};

}  // namespace backspool
