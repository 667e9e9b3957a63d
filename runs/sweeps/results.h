// What a sweep's runs measured, gathered from their folders.
#pragma once

#include <string>
#include <vector>

#include "runs/report/document.h"
#include "runs/sweep.h"
#include "runs/sweeps/grid.h"
#include "runs/sweeps/outcome.h"
#include "runs/training/run_folder.h"

namespace backspool {

/// A figure that does not exist is NaN.
struct RunResult {
  explicit RunResult(const SweepRun& of);

  bool is_finished() const { return outcome.status == Outcome::kFinished; }
  SweepRow row() const;

  const SweepRun* run;
  Outcome outcome;
  History history;
  int64_t parameters;
  double flops_per_update;
  double train_loss = RunState::kNone, val_loss = RunState::kNone;  ///< The last ones.
  Point best{RunState::kNone, RunState::kNone};                     ///< Of validation.
};

/// results.csv: a row for each run.
Table results_table(const SweepResults& results);

Document report_on(const Sweep& sweep, const std::vector<RunResult>& results);

}  // namespace backspool
