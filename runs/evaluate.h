// Scoring a model on text or on a task.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runs/model.h"

namespace backspool {

struct Score {
  std::string name;
  double value = 0;
  bool is_count = false;
};

/// What `eval` prints for one model, in that order.
struct Scores {
  std::vector<Score> all;

  /// Throws an Error if the task has no such score.
  double operator[](std::string_view name) const;
};

/// `settings` are the options of `eval`, such as `data`, `task` and `limit`. A stop throws Stopped.
Scores evaluate(const Model& model, const Settings& settings = {}, const Control& control = {});
/// Loads the model only for this, by default in float32, so it also takes the settings of `load`.
Scores evaluate(const std::string& name, const Settings& settings = {},
                const Control& control = {});

}  // namespace backspool
