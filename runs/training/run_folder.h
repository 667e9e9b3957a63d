// A run's out_dir: who may write there, and its logs.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "framework/core/observer.h"
#include "runs/report/plot.h"
#include "runs/report/tensorboard.h"
#include "runs/training/out_dir.h"
#include "runs/training/plan.h"

namespace backspool {

/// Keeps other processes out of a folder while it lives. The first rank holds it for all.
class FolderLock {
 public:
  /// Locks the folder if a run has used it, and writes nothing.
  explicit FolderLock(fs::path folder);
  /// Makes the folder if need be, and locks it. If it is locked already, this fails when its name
  /// has since passed to another folder.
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
  std::vector<Point> rewards;  ///< If there are any, they are plotted in place of the losses.
  bool is_cross_entropy = true;
  std::vector<Point> accuracies;  ///< DPO's, on held-out pairs. Only `read` gives them.

  static History read(const fs::path& out_dir);
  void draw(const fs::path& file) const;
};

/// An event as log.txt has it, and as metrics.jsonl has it. Each is one whole line.
struct LogEntry {
  explicit LogEntry(const StepMetrics& metrics);
  explicit LogEntry(const EvaluationMetrics& metrics);

  std::string text, json;
};

class RunFolder {
 public:
  /// Refuses a folder that holds another run, or files of the user's under our names.
  static void check(const Plan& plan);
  /// Refuses a path that exists, as one of the user's.
  static void check_absent(const fs::path& path);
  /// Removes the files of the run that is there. Its models are set aside instead, unless
  /// `overwrite` is set and they are as they were saved.
  static void clear(const fs::path& out_dir, bool overwrite);
  /// The step_N/ folders by their steps, with those whose save was cut short.
  static std::map<int64_t, fs::path> kept_models(const fs::path& out_dir);

  /// Writes config.yaml, and opens the logs: empty, or as they were at the checkpoint.
  explicit RunFolder(const Plan& plan);

  /// Both also tell the observer.
  void log(const StepMetrics& metrics);
  void log(const EvaluationMetrics& metrics);
  /// A line for log.txt, which is also a note.
  void log(const std::string& remark);
  /// Lines for rollouts.jsonl.
  void add_rollouts(std::string_view lines) const;
  /// Appends to samples.txt, unless the run got as far before it was resumed.
  static void add_sample(const OutDir& folder, const std::string& sample);
  /// Makes the logs durable, and notes their lengths.
  void sync(RunState& state) const;
  void draw(const OutDir& folder) const;
  const History& history() const { return history_; }

 private:
  void write(const LogEntry& entry);

  fs::path path_;
  File log_, metrics_;
  std::optional<File> rollouts_;
  History history_;
  std::optional<EventWriter> events_;
};

}  // namespace backspool
