// The usual objective: the cross-entropy of each token that counts, given those before it.
#pragma once

#include <map>

#include "framework/core/replay.h"
#include "framework/engine/batch_source.h"
#include "framework/engine/feeder.h"
#include "framework/engine/objective.h"

namespace backspool {

class NextToken : public Objective {
 public:
  using Rows = std::shared_ptr<const BatchSource>;
  /// Gives the rows for `estimate`, which reads their first `count`.
  using Samples = std::function<Rows(bool is_held_out, int64_t count)>;

  NextToken(const LanguageModel& model, Rows data, const Batching& batching, Samples samples = {});

  UpdateReport add_gradient(int64_t iter, Gradient& gradient) override;
  Estimate estimate(bool is_held_out, int64_t count) override;
  /// The mean loss without dropout, over the first `rows` of `data`, or all if it has fewer.
  double estimate_loss(const BatchSource& data, int64_t rows);

 protected:
  struct Batch {
    Tensor ids, dropout_keys;
    Packing packing;
    Tensor picked;   ///< The tokens that count, which alone reach the head. Absent: all.
    Tensor targets;  ///< For those.
    Tensor scale;    ///< 1 / the counted tokens of the whole update.
    Tensor share;    ///< This batch's of those.
    Tensor real;     ///< 0 for padding. Absent: there is none.
  };

  /// The batch's part of the update's loss, for backward to start from.
  virtual Tensor loss(Tensor hidden, const Batch& batch) const;
  /// The loss of each of its targets, with no gradient.
  virtual Tensor token_losses(Tensor hidden, const Batch& batch) const;

  const LanguageModel& model() const { return model_; }

 private:
  /// The rows of one pass.
  struct MicroBatch {
    Range rows;
    Shape shape;        ///< Without the padding at their ends.
    int64_t picks = 0;  ///< The room for the tokens that count.
  };

  /// An update's, without the empty ones at its end.
  Range sequences_of(int64_t iter) const;
  /// One data-parallel rank's share of some sequences, in batches.
  std::vector<Range> split(Range sequences, int rank) const;
  /// This rank's.
  std::vector<MicroBatch> batches_of(const BatchSource& data, Range sequences) const;
  void feed(const BatchSource& data, const MicroBatch& batch);
  Batch fed(const MicroBatch& batch, bool is_packed) const;
  /// Room for a pass's loads of the experts, if the model has any.
  Balancing balancing(const Batch& batch) const;
  /// After forward: reports the load-balancing loss, and readies its gradient.
  void balance(const Balancing& loads, const Batch& batch, const Gradient& gradient) const;
  void run_passes(const std::vector<MicroBatch>& batches, bool is_last, Gradient& gradient);

  const LanguageModel& model_;
  Device& device_;
  const Mesh& mesh_;
  Rows data_;
  Batching batching_;
  Samples samples_;
  Feeder feeder_;
  float scale_ = 0;  ///< Of the update that is being fed.
  Tensor estimate_;
  std::map<std::tuple<int64_t, int64_t, bool, bool>, Replay> passes_;
  std::map<std::tuple<int64_t, int64_t, bool>, Replay> estimate_passes_;
};

}  // namespace backspool
