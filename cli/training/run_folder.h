// A run's out_dir: who may write there, and its logs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/report/plot.h"
#include "cli/training/plan.h"

namespace backspool::cli {

/// Keeps other processes out of a folder while it lives. The first rank holds it for all.
class FolderLock {
 public:
  /// Locks the folder if a run has used it, and writes nothing.
  explicit FolderLock(fs::path folder);
  /// Makes the folder if need be, and locks it.
  void acquire();
  /// Whether the folder has been locked before, and not for a single run.
  bool has_been_swept() const;

 private:
  fs::path folder_;
  std::optional<File> file_;
};

/// The losses in a run's metrics.jsonl.
struct History {
  std::vector<Point> batches, train, validation;

  static History read(const fs::path& out_dir);
};

/// How log lines are also printed: as results, as JSON results, or evaluations alone as notes.
enum class Echo : uint8_t { lines, json, notes };

class RunFolder {
 public:
  /// Refuses a folder that holds another run, or files of the user's under our names.
  static void check(const Plan& plan);
  /// Removes the files of the run that is there. Its models are set aside instead, unless
  /// `overwrite` is set and they are as they were saved.
  static void clear(const fs::path& out_dir, bool overwrite);

  /// Writes config.yaml, and opens the logs: empty, or as they were at the checkpoint.
  RunFolder(const Plan& plan, Echo echo);

  const fs::path& path() const { return path_; }
  /// An `mfu` of 0 is left out, and so is a `val_loss` that is NaN.
  void log_step(const StepReport& report, double rate, double tokens_per_s, double mfu);
  void log_evaluation(int64_t step, double train_loss, double val_loss);
  /// Makes the logs durable, and notes their lengths.
  void sync(RunState& state) const;
  void draw() const;

 private:
  void write(const std::string& line, const JsonObject& metrics);

  fs::path path_;
  Echo echo_;
  File log_, metrics_;
  History history_;
};

}  // namespace backspool::cli
