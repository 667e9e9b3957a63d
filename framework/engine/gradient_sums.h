#pragma once

#include "framework/nn/parameter_store.h"

namespace backspool {

/// Adds up one update's gradients over the ranks that each found a part of them.
class GradientSums {
 public:
  explicit GradientSums(const ParameterStore& store) : store_(store) {}

  /// Starts on the whole buckets of the matrices before `end`, while backward goes on.
  void start(int64_t end) {
    while (end - started_ >= kBucket) start_next(kBucket);
  }

  void finish() {
    const auto& [matrices, vectors] = store_.groups();
    start(matrices.count);
    start_next(matrices.count - started_);
    store_.mesh().data.sum(vectors.grads, true);
    store_.mesh().data.finish_sums();
    for (const Parameter& p : store_.parameters()) {
      int64_t first = 0;
      for (const Piece& piece : p.pieces) {
        const int64_t count = piece.rows.count() * p.columns.count();
        piece.sharers.sum(store_.gradient(p).view(std::exchange(first, first + count), {count}));
      }
    }
  }

 private:
  static constexpr int64_t kBucket = 8 << 20;

  void start_next(int64_t count) {
    const Tensor& grads = store_.groups()[ParameterStore::kMatrices].grads;
    store_.mesh().data.sum(grads.view(std::exchange(started_, started_ + count), {count}), true);
  }

  const ParameterStore& store_;
  int64_t started_ = 0;
};

}  // namespace backspool
