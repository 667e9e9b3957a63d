// Training every combination of some keys.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "framework/core/observer.h"
#include "runs/settings.h"

namespace backspool {

/// A row of results.csv. A figure that does not exist is NaN.
struct SweepRow {
  std::vector<std::string> values;  ///< Of the axes, as they were written.
  std::string out_dir;
  int64_t parameters = 0;
  double val_loss = 0, best_val_loss = 0, tokens_per_s = 0, seconds = 0;
  std::string status;             ///< "ok", "diverged" or "out_of_memory".
  int64_t steps = 0, tokens = 0;  ///< That a finished run has trained for.
  /// The two losses again. They exist only where the runs' tokenizers differ.
  double bits_per_byte = 0, best_bits_per_byte = 0;
  int64_t active_parameters = 0;  ///< Without the experts that a token does not go through.
  /// On held-out data, at the end and for `best/`: GRPO's reward, and DPO's reward accuracy.
  double val_reward = 0, best_val_reward = 0, val_reward_accuracy = 0, best_val_reward_accuracy = 0;
};

struct SweepResults {
  std::filesystem::path out_dir;  ///< It has results.csv, report.md and report.html.
  std::vector<std::string> axes;  ///< The swept keys.
  std::vector<SweepRow> rows;
};

/// `file` is a config with a `sweep` map, and a list in `overrides` replaces a swept one. A stop
/// saves the run under way and throws Stopped; the same call then goes on from there. With
/// more values or a greater length, it extends a sweep that has ended.
SweepResults sweep(const std::filesystem::path& file, const Settings& overrides = {},
                   const Control& control = {});

}  // namespace backspool
