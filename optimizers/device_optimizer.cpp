#include "optimizers/device_optimizer.h"

#include <cstring>

#include "framework/backends/backend.h"

namespace backspool {

std::vector<std::string> state_names(UpdateRule rule) {
  if (rule == UpdateRule::adamw) return {"exp_avg", "exp_avg_sq"};
  return {rule == UpdateRule::sgd ? "momentum_buffer" : "sum"};
}

DeviceOptimizer::DeviceOptimizer(ParameterStore& store, const OptimizerSettings& settings)
    : store_(store),
      settings_(settings),
      weights_(store),
      scalars_(Tensor::empty(store.device(), {sizeof(UpdateScalars) / sizeof(float)})) {
  const auto zeros = [&](int group) {
    return Tensor::full(store.device(), {store.groups()[group].count}, 0);
  };
  for (size_t i = 0; i < state_names(settings.rule).size(); ++i)
    state_.emplace_back(std::array{zeros(0), zeros(1)});
}

void DeviceOptimizer::step(double learning_rate) {
  const Tensor norm = Tensor::full(store_.device(), {}, 0);
  for (const ParameterGroup& group : store_.groups()) {
    launch(store_.device(), kernel::Sum{group.grads, {norm, true}, group.count, true});
  }
  update(settings_.scalars(steps_++, learning_rate), norm);
}

void DeviceOptimizer::update(const UpdateScalars& scalars, const Tensor& squared_norm) {
  scalars_.send([&](void* host) { std::memcpy(host, &scalars, sizeof(scalars)); });
  for (const int index : {ParameterStore::kMatrices, ParameterStore::kVectors}) {
    const ParameterGroup& group = store_.groups()[index];
    launch(
        store_.device(),
        kernel::Update{
            .rule = settings_.rule,
            .scalars = scalars_.tensor().data<UpdateScalars>(),
            .squared_norm = squared_norm.data<float>(),
            .weight_decay =
                index == ParameterStore::kMatrices ? static_cast<float>(settings_.weight_decay) : 0,
            .grads = group.grads.data<float>(),
            .weights = group.master.data<float>(),
            .state1 = state_[0].groups[index].data<float>(),
            .state2 = state_.size() > 1 ? state_[1].groups[index].data<float>() : nullptr,
            .rounded = group.values.dtype() != DType::float32 ? Out(group.values) : Out(),
            .count = group.count});
  }
}

std::map<std::string, WeightArray*> DeviceOptimizer::state() {
  std::map<std::string, WeightArray*> arrays;
  for (size_t i = 0; i < state_.size(); ++i) arrays[state_names(settings_.rule)[i]] = &state_[i];
  return arrays;
}

}  // namespace backspool
