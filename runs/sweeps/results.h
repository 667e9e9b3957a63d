// What a sweep's runs measured, gathered from their folders.
#pragma once

#include <string>
#include <vector>

#include "runs/evaluation/scored_text.h"
#include "runs/report/document.h"
#include "runs/sweep.h"
#include "runs/sweeps/grid.h"
#include "runs/sweeps/outcome.h"
#include "runs/training/run_folder.h"

namespace backspool {

/// A figure that does not exist is NaN.
struct RunResult {
  RunResult(const SweepRun& of, const ScoredText& validation);

  bool is_finished() const { return outcome.status == Outcome::kFinished; }
  SweepRow row(bool with_bits) const;
  /// Whether their losses are on the same text, up to where a token ends.
  bool compares_with(const RunResult& other) const;

  const SweepRun* run;
  Outcome outcome;
  History history;
  ScoredText held_out;
  int64_t parameters, active_parameters, steps = 0, tokens_per_update;
  double flops_per_token;
  double train_loss = RunState::kNone, val_loss = RunState::kNone;  ///< The last ones.
  Point best{RunState::kNone, RunState::kNone};                     ///< Of validation.
};

/// results.csv: a row for each run. Lengths and bits per byte come last, where they matter.
Table results_table(const SweepResults& results);

Document report_on(const Sweep& sweep, const std::vector<RunResult>& results);

}  // namespace backspool
