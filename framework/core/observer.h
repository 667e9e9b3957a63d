// The library never prints, exits or handles a signal. It tells an observer what happens, and ends
// early when a stop token asks it to.
#pragma once

#include <cstdint>
#include <stop_token>
#include <string_view>

#include "framework/core/error.h"

namespace backspool {

struct ProgressReport {
  std::string_view label, unit;
  int64_t done = 0, total = 0;  ///< A `total` of 0 is unknown.
  double seconds = 0;           ///< Since this work began.
  double rate = 0;              ///< Units a second.
  bool has_ended = false;       ///< This work makes no more reports.
};

/// One update. Its loss and gradient norm come before the update, and before clipping.
struct StepMetrics {
  int64_t iter = 0;  ///< From 0.
  float loss = 0, grad_norm = 0;
  double learning_rate = 0, seconds = 0, tokens_per_s = 0;
  double mfu = 0;  ///< 0 where the device's peak is unknown.
};

struct EvaluationMetrics {
  int64_t step = 0;  ///< Finished updates.
  double train_loss = 0;
  double val_loss = 0;  ///< NaN without a validation split.
};

/// Every call comes on the thread that asked for the work.
class Observer {
 public:
  virtual ~Observer() = default;

  /// One line for a person to read.
  virtual void on_note(std::string_view /*line*/) {}
  /// At most ten times a second. It must not throw.
  virtual void on_progress(const ProgressReport& /*progress*/) {}
  /// Between these two, a run has updates that a kill would lose and a stop would save.
  virtual void on_train_begin() {}
  virtual void on_train_end() noexcept {}
  /// Every `log_interval` updates.
  virtual void on_step(const StepMetrics& /*metrics*/) {}
  virtual void on_evaluation(const EvaluationMetrics& /*metrics*/) {}
  /// The next whole characters of a sample that is being generated.
  virtual void on_text(int64_t /*sample*/, std::string_view /*text*/) {}
};

/// How a caller follows one piece of work, and stops it. By default it does neither.
struct Control {
  Observer* observer = nullptr;
  std::stop_token stop = {};
};

/// Work ended early because its stop token asked. A run has then been saved.
class Stopped : public Error {
 public:
  using Error::Error;
};

}  // namespace backspool
