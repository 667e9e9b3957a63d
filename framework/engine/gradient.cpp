#include "framework/engine/gradient.h"

#include "framework/backends/backend.h"

namespace backspool {

Gradient::Gradient(ParameterStore& store, Optimizer& optimizer)
    : store_(store), optimizer_(optimizer), totals_(Tensor::full(store.device(), {4}, 0)) {}

void Gradient::accumulate(bool is_first, bool is_last, const std::function<void()>& passes) {
  sums_.emplace(store_);
  if (is_first) {
    totals_.view(0, {}).fill(0);
    balance().fill(0);
  }
  store_.begin_gradients(!is_first);
  passes();
  store_.after_gradients = nullptr;
  store_.end_gradients();
  if (!is_last) return;
  sums_->finish();
  find_totals();
}

void Gradient::add_loss(const Tensor& loss) const {
  if (store_.mesh().tensor.is_first()) store_.device().convert(loss, {totals_, true}, 1);
}

void Gradient::begin_last_backward() {
  store_.after_gradients = [this](int64_t end) {
    store_.mesh().world.size() > 1 ? sums_->start(end) : optimizer_.take_gradients(end);
  };
}

void Gradient::find_totals() {
  Device& device = store_.device();
  store_.mesh().world.sum(totals_.view(0, {}));
  store_.mesh().world.sum(balance());
  // The norm starts from 0 times the loss and the previous norm. So if either is not finite,
  // neither is this norm or any later one, and the updates already enqueued do nothing.
  const Tensor norm = totals_.view(1, {});
  launch(device, kernel::Sum{.x = totals_, .out = {norm}, .count = 2, .scale = 0});
  for (const ParameterGroup& group : store_.groups()) {
    for (const Range owned : group.owned) {
      launch(device, kernel::Sum{.x = group.grads.view(owned.first, {owned.count()}),
                                 .out = {norm, true},
                                 .count = owned.count(),
                                 .squares = true});
    }
  }
  store_.mesh().model.sum(norm);
}

}  // namespace backspool
