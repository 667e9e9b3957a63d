// Results go to standard output, and all else to standard error.
#pragma once

#include <optional>
#include <string_view>

#include "cli/signals.h"
#include "framework/core/reporting.h"
#include "runs/training/run_folder.h"

namespace backspool::cli {

/// Prints a line, above the progress bar if there is one. Control characters are shown as escapes.
void print_note(std::string_view line);
/// Writes to standard output at once: exactly, unless it is a terminal, which gets escapes too.
/// Throws if that fails.
void print_result(std::string_view text);
/// Turns notes, results and progress off, for all ranks but the first.
void silence_console(bool silent);

/// Shows the library's work. A command that wants more than notes and progress puts one of its own
/// in a ControlScope.
class Console : public Observer {
 public:
  /// How a run's log is printed: as results, as JSON results, or evaluations alone as notes.
  enum class Echo : uint8_t { lines, json, notes };

  explicit Console(Echo echo = Echo::notes) : echo_(echo) {}

  void on_note(std::string_view line) override { print_note(line); }
  /// A bar with the rate and the time left on a terminal, and a plain line now and then on a pipe.
  void on_progress(const ProgressReport& progress) override;
  /// At other times, a signal ends the program at once.
  void on_train_begin() override { signals_.emplace(); }
  void on_train_end() noexcept override { signals_.reset(); }
  void on_step(const StepMetrics& metrics) override;
  void on_evaluation(const EvaluationMetrics& metrics) override;

 private:
  /// Whether it was printed as a result.
  bool echo(const LogEntry& entry);

  Echo echo_;
  Stopwatch since_shown_;
  std::optional<DeferredSignals> signals_;
};

}  // namespace backspool::cli
