#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>

#include "framework/core/replay.h"
#include "framework/engine/batch_source.h"
#include "framework/engine/feeder.h"
#include "framework/engine/optimizer.h"
#include "framework/nn/language_model.h"

namespace backspool {

struct Batching {
  int64_t length = 0;  ///< Tokens in a sequence.
  int64_t batch = 0;   ///< The most sequences at a time.
  int64_t update = 0;  ///< The sequences in an update, whatever the ranks; 0 is one batch.
  uint64_t seed = 0;
  Recompute recompute;

  int64_t sequences() const { return update > 0 ? update : batch; }
  int64_t tokens() const { return sequences() * length; }
};

struct StepReport {
  int64_t iter = 0;
  float loss = 0, grad_norm = 0;  ///< Before the update, and before clipping.
  double seconds = 0;
  int64_t tokens = 0;
};

/// Runs training steps. A GPU works ahead of the reports, so that it never waits for the host.
class Trainer {
 public:
  Trainer(LanguageModel& model, Optimizer& optimizer, std::shared_ptr<const BatchSource> data,
          const Batching& batching);

  /// Enqueues update number `iter`, counted from 0.
  void enqueue(int64_t iter, const UpdateScalars& scalars);
  /// Whether `collect` should come before the next `enqueue`.
  bool is_busy() const { return std::ssize(pending_) > (device_.info().is_gpu ? kAhead : 0); }
  bool is_idle() const { return pending_.empty(); }
  /// Waits for the oldest step. Throws Diverged if its loss or gradient is not finite; neither it
  /// nor any step after it has then changed the weights.
  StepReport collect();

  /// The mean loss without dropout, over the first `rows` of `data`, or all if it has fewer.
  double estimate_loss(const BatchSource& data, int64_t rows);
  /// The end of a message about divergence before update `iter`: the first tensor at fault, and
  /// the cure. All ranks call it together.
  std::string diagnosis(int64_t iter);

 private:
  static constexpr int64_t kAhead = 1;

  struct Pending {
    int64_t iter, tokens;
    std::shared_ptr<Event> begin, end;
  };
  struct Batch {
    Tensor ids, targets, dropout_keys, scale;
    Packing packing;
  };

  /// An update's, without the empty ones at its end.
  Range sequences_of(int64_t iter) const;
  /// Of a batch of those sequences, without the padding at their ends.
  Shape shape_of(const BatchSource& data, Range sequences) const;
  /// This rank's share of some sequences, in batches.
  std::vector<Range> batches_of(Range sequences) const;
  void feed(const BatchSource& data, Range sequences);
  Batch fed(const Shape& shape, bool is_packed) const;
  void enqueue_gradient(int64_t iter);
  void add_gradient(const std::vector<Range>& batches, bool is_first, bool is_last);
  void find_totals();
  float* results_of(int64_t iter) const;
  std::string first_fault() const;

  LanguageModel& model_;
  Optimizer& optimizer_;
  Device& device_;
  const Mesh& mesh_;
  std::shared_ptr<const BatchSource> data_;
  Batching batching_;
  Feeder feeder_;
  float scale_ = 0;  ///< Of the loss: 1 / the counted tokens of the update that is being fed.
  Tensor totals_;    ///< The loss and the gradient's squared norm.
  Tensor estimate_;
  Memory results_;  ///< `totals_` of the pending steps.
  std::map<std::tuple<int64_t, bool, bool>, Replay> passes_;
  std::map<std::pair<int64_t, bool>, Replay> estimate_passes_;
  std::deque<Pending> pending_;
};

}  // namespace backspool
