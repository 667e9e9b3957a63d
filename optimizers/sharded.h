#pragma once

#include "optimizers/wrapper.h"

namespace backspool {

/// ZeRO-1. The inner optimizer covers only this data-parallel rank's share of the weights, and the
/// ranks then tell each other the results.
class ShardedOptimizer final : public OptimizerWrapper {
 public:
  using OptimizerWrapper::OptimizerWrapper;

  void update(const UpdateScalars& scalars, const Tensor& squared_norm) override {
    inner_->update(scalars, squared_norm);
    share_weights();
  }
  void publish() override {
    inner_->publish();
    share_weights();
  }

 private:
  void share_weights() {
    inner_->finish();
    const Group& ranks = store_.mesh().data;
    for (const int group : {ParameterStore::kMatrices, ParameterStore::kVectors}) {
      for (int rank = 0; rank < ranks.size(); ++rank) {
        const Range share = store_.share_of(group, rank);
        ranks.broadcast(store_.groups()[group].values.view(share.first, {share.count()}), rank);
      }
    }
  }
};

}  // namespace backspool
