// The library never prints, exits or handles a signal. It tells an observer what happens, and ends
// early when a stop token asks it to.
#pragma once

#include <cstdint>
#include <functional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "framework/core/error.h"

namespace backspool {

struct ProgressReport {
  std::string_view label, unit;
  int64_t done = 0, total = 0;  ///< A `total` of 0 is unknown.
  double seconds = 0;           ///< Since this work began.
  double rate = 0;              ///< Units a second.
  bool has_ended = false;       ///< This work makes no more reports.
};

/// A figure that only some objectives have, under its name in metrics.jsonl.
struct Metric {
  std::string name;
  double value = 0;
};

/// One update. Its loss and gradient norm come before the update, and before clipping.
struct StepMetrics {
  int64_t iter = 0;  ///< From 0.
  float loss = 0, grad_norm = 0;
  double learning_rate = 0, seconds = 0, tokens_per_s = 0;
  double mfu = 0;  ///< 0 where the device's peak is unknown.
  std::vector<Metric> others = {};
};

struct EvaluationMetrics {
  int64_t step = 0;       ///< Finished updates.
  double train_loss = 0;  ///< NaN if the model writes its own replies.
  double val_loss = 0;    ///< NaN without a validation split.
  std::vector<Metric> others = {};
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

/// A reply that the model has written to a record's prompt.
struct Rollout {
  std::string record;  ///< A JSON object, with all of the record's fields.
  std::string prompt;  ///< In JSON: the record's text, or its messages without any last reply.
  std::string completion;
  std::vector<int32_t> ids;  ///< Of the completion, with any token that ended it.
};

struct RewardRequest {
  std::vector<Rollout> replies;
  double timeout = 0;  ///< `reward_timeout`, which only the function itself can keep to.
};

/// Gives a number for each reply. If it throws, a run is saved, and ends.
using RewardFunction = std::function<std::vector<double>(const RewardRequest&)>;

/// How a caller follows one piece of work, stops it, and rewards its replies. Each is optional.
struct Control {
  Observer* observer = nullptr;
  std::stop_token stop = {};
  RewardFunction reward = {};  ///< What `reward: function` calls.
};

/// Work ended early because its stop token asked. A run has then been saved.
class Stopped : public Error {
 public:
  using Error::Error;
};

}  // namespace backspool
