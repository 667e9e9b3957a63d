// The options of `eval`, and the scores that come of them.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "framework/data/dataset/rules.h"
#include "runs/evaluate.h"
#include "runs/inference/model_source.h"

namespace backspool {

struct EvalOptions {
  std::vector<std::string> data;
  DataRules data_rules;
  std::string chat_template, task = "loss", split = "auto";
  std::optional<int64_t> limit, context, stride;

  void add_options(Options& options);
};

/// The inputs are checked and ready, and only the model's weights are still to be loaded.
struct Evaluation {
  std::function<Scores(const LanguageModel&)> score;
  uint64_t text = 0;  ///< For a loss: equal where the same text is scored.
};
Evaluation prepare_evaluation(const EvalOptions& options, const ModelSource& source);

/// Prepares them all, so that bad input is refused first. Then it loads and scores one at a time.
void evaluate_each(const std::vector<std::string>& names, const EvalOptions& options,
                   const Runtime& runtime, const std::function<void(size_t, const Scores&)>& use);

}  // namespace backspool
