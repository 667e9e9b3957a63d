// The options of `eval`, and the scores that come of them.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "framework/data/rules.h"
#include "runs/evaluate.h"
#include "runs/feedback/reward.h"
#include "runs/loading/model_source.h"

namespace backspool {

struct EvalOptions {
  std::vector<std::string> data;
  DataRules data_rules;
  std::string reference, chat_template, task = "loss", split = "auto";
  std::optional<int64_t> limit, context, stride;
  RewardSpec reward{.answer_field = ""};
  std::optional<int64_t> max_new_tokens;
  std::string replies;

  void add_options(Options& options);
};

/// Any reference is loaded beside it, for this alone.
Scores evaluate_loaded(const LoadedModel& model, const EvalOptions& options);

/// Prepares them all, so that bad input is refused first. Then it loads and scores one at a time.
void evaluate_each(const std::vector<std::string>& names, const EvalOptions& options,
                   const Runtime& runtime, const std::function<void(size_t, const Scores&)>& use);

}  // namespace backspool
