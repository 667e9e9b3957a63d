// What a sweep's runs measured, gathered from their folders.
#pragma once

#include <map>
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
  bool shares_text_with(const RunResult& other) const;
  /// The same, and they are by the same formula.
  bool compares_with(const RunResult& other) const {
    return formula == other.formula && shares_text_with(other);
  }
  /// Of DPO: the same with minus its reward accuracy as its loss, which no key scales.
  RunResult by_accuracy() const;

  const SweepRun* run;
  Outcome outcome;
  History history;
  ScoredText held_out;
  /// The objective, and the keys that enter its held-out loss.
  std::map<std::string, std::string> formula;
  int64_t parameters, active_parameters, steps = 0, tokens = 0;
  double flops_per_token;
  double train_loss = RunState::kNone, val_loss = RunState::kNone;  ///< The last ones.
  Point best{RunState::kNone, RunState::kNone};                     ///< Of validation.
};

/// results.csv: a row for each run. Lengths, bits per byte and rewards come last, where they
/// matter.
Table results_table(const SweepResults& results);

Document report_on(const Sweep& sweep, const std::vector<RunResult>& results);

}  // namespace backspool
