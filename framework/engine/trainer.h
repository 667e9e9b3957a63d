#pragma once

#include <cstdint>
#include <deque>
#include <string>

#include "framework/engine/objective.h"

namespace backspool {

struct StepReport : UpdateReport {
  int64_t iter = 0;
  float loss = 0, grad_norm = 0;  ///< Before the update, and before clipping.
  double seconds = 0;
};

/// Runs training steps. A GPU works ahead of the reports, so that it never waits for the host.
class Trainer {
 public:
  Trainer(ParameterStore& store, Optimizer& optimizer, Objective& objective);

  /// Enqueues update number `iter`, counted from 0.
  void enqueue(int64_t iter, const UpdateScalars& scalars);
  /// Whether `collect` should come before the next `enqueue`.
  bool is_busy() const { return std::ssize(pending_) > (device_.info().is_gpu ? kAhead : 0); }
  bool is_idle() const { return pending_.empty(); }
  /// Waits for the oldest step. Throws Diverged if its loss or gradient is not finite; neither it
  /// nor any step after it has then changed the weights.
  StepReport collect();

  /// The end of a message about divergence before update `iter`: the first tensor at fault, and
  /// the cure. All ranks call it together.
  std::string diagnosis(int64_t iter);

 private:
  static constexpr int64_t kAhead = 1;

  struct Pending {
    int64_t iter;
    UpdateReport report;
    std::shared_ptr<Event> begin, end;
  };

  float* results_of(int64_t iter) const;
  std::string first_fault() const;

  const ParameterStore& store_;
  Optimizer& optimizer_;
  Objective& objective_;
  Device& device_;
  Gradient gradient_;
  Memory results_;  ///< The gradient's totals, for each pending step.
  std::deque<Pending> pending_;
};

}  // namespace backspool
