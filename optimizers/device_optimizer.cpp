#include "optimizers/device_optimizer.h"

#include <cstring>

#include "framework/backends/backend.h"
#include "framework/core/error.h"

namespace backspool {

std::vector<std::string> state_names(UpdateRule rule) {
  switch (rule) {
    case UpdateRule::adamw:
      return {"exp_avg", "exp_avg_sq"};
    case UpdateRule::sgd:
      return {"momentum_buffer"};
    case UpdateRule::adagrad:
      return {"sum"};
  }
  __builtin_unreachable();
}

DeviceOptimizer::DeviceOptimizer(ParameterStore& store, const OptimizerSettings& settings,
                                 const std::optional<GroupRanges>& ranges)
    : store_(store),
      settings_(settings),
      weights_(store),
      scalars_(Tensor::empty(store.device(), {sizeof(UpdateScalars) / sizeof(float)})) {
  require(static_cast<bool>(store.groups()[0].grads),
          "DeviceOptimizer: the store is not allocated for training");
  weights_.held = ranges.value_or(all_of(store));
  spans_ = spans_of(store, settings, weights_.held);
  take_weights();
  for (size_t i = 0; i < state_names(settings.rule).size(); ++i)
    state_.emplace_back(store, settings, weights_.held);
}

void DeviceOptimizer::take_weights() {
  // Weights that have the state's type are their own master copy.
  for (const int index : {0, 1}) {
    const ParameterGroup& group = store_.groups()[index];
    weights_.groups[index] = own(index, group.values).to(group.grads.dtype());
  }
  initializations_ = store_.initializations();
}

Tensor DeviceOptimizer::own(int group, const Tensor& flat) const {
  return flat.view(weights_.held[group].first, {weights_.held[group].count()});
}

void DeviceOptimizer::publish() {
  for (const int group : {0, 1}) {
    const Tensor values = own(group, store_.groups()[group].values);
    if (values.dtype() != weights_.groups[group].dtype()) values.copy_from(weights_.groups[group]);
  }
}

void DeviceOptimizer::step(double learning_rate) {
  if (store_.initializations() != initializations_) take_weights();
  const Tensor norm = Tensor::full(store_.device(), {}, 0);
  for (const ParameterGroup& group : store_.groups()) {
    launch(
        store_.device(),
        kernel::Sum{.x = group.grads, .out = {norm, true}, .count = group.count, .squares = true});
  }
  update(settings_.scalars(steps_++, learning_rate), norm);
}

void DeviceOptimizer::update(const UpdateScalars& scalars, const Tensor& squared_norm) {
  scalars_.send([&](void* host) { std::memcpy(host, &scalars, sizeof(scalars)); });
  for (const auto& [index, elements, treatment, rounding_key] : spans_) {
    const ParameterGroup& group = store_.groups()[index];
    const Shape shape{elements.count()};
    const Tensor values = group.values.view(elements.first, shape);
    const Tensor weights =
        weights_.groups[index].view(elements.first - weights_.held[index].first, shape);
    launch(store_.device(),
           kernel::Update{.rule = settings_.rule,
                          .scalars = scalars_.tensor().data<UpdateScalars>(),
                          .squared_norm = squared_norm.data<float>(),
                          .weight_decay = treatment.weight_decay,
                          .grads = group.grads.view(elements.first, shape),
                          .weights = weights,
                          .state1 = state_[0].view(index, elements),
                          .state2 = state_.size() > 1 ? state_[1].view(index, elements) : Tensor(),
                          .rounded = values.dtype() != weights.dtype() ? values : Tensor(),
                          .count = elements.count(),
                          .rate_factor = treatment.rate_factor,
                          .rounding_key = rounding_key});
  }
}

std::map<std::string, WeightArray*> DeviceOptimizer::state() {
  std::map<std::string, WeightArray*> arrays;
  for (size_t i = 0; i < state_.size(); ++i) arrays[state_names(settings_.rule)[i]] = &state_[i];
  return arrays;
}

}  // namespace backspool
