#pragma once

#include <cstdint>
#include <limits>

#include "framework/io/files.h"
#include "runs/settings.h"

namespace backspool {

/// A checkpoint's trainer.json. Batches and dropout follow from the seed and the step, so there is
/// no random state.
struct RunState {
  static constexpr const char* kFile = "trainer.json";
  static constexpr double kNone = std::numeric_limits<double>::quiet_NaN();

  int64_t step = 0;
  double best_val_loss = kNone;
  double seconds = 0;       ///< Of the whole run so far,
  double step_seconds = 0;  ///< and of its updates alone.
  /// How long the logs were. A resumed run cuts them back to that.
  int64_t log_bytes = 0, metrics_bytes = 0;
  std::string data_fingerprint;
  Settings config;
  int64_t best_rows = 0;         ///< Of the validation that `best_val_loss` is over.
  std::string base_fingerprint;  ///< Of the model under its adapters, if it has any.
  std::string hub_model;         ///< "owner/model@commit", if it started from one.
  std::string first_weights;     ///< The fingerprint of the model that it started from, if any.
  std::string frozen_weights;    ///< The same of its teacher, or of a reference that it keeps.
  int64_t rollouts_bytes = 0;    ///< As for the logs.
  bool owes_evaluation = false;  ///< A signal or a reward ended the one at this step.

  /// Of a key in `config`; empty if it has none.
  std::string value_of(std::string_view key) const;

  static RunState read(const fs::path& checkpoint);
  void write(const fs::path& checkpoint) const;
};

}  // namespace backspool
