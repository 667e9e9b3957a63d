#include "optimizers/top_k.h"

#include <bit>
#include <cmath>

#include "framework/backends/backend.h"

namespace backspool {

TopKOptimizer::TopKOptimizer(ParameterStore& store, std::unique_ptr<Optimizer> inner,
                             double keep_fraction)
    : OptimizerWrapper(store, std::move(inner)),
      kept_(std::ceil(keep_fraction * static_cast<double>(store.count()))),
      unsent_(store.device(), all_of(store)) {}

/// Magnitudes sort as their bits do, so each histogram fixes the next ten or eleven of them.
float TopKOptimizer::find_threshold() const {
  constexpr int64_t kBins = kernel::Histogram::kBins;
  uint32_t prefix = 0;
  double room = kept_;
  for (const uint32_t shift : {20, 10, 0}) {
    const Tensor counts = Tensor::full(store_.device(), {kBins, 2}, 0, DType::int32);
    for (const int group : {ParameterStore::kMatrices, ParameterStore::kVectors}) {
      for (const Range owned : store_.groups()[group].owned) {
        launch(store_.device(),
               kernel::Histogram{.x = unsent_.groups[group].data<float>() + owned.first,
                                 .counts = counts.data<uint64_t>(),
                                 .count = owned.count(),
                                 .prefix = prefix,
                                 .shift = shift});
      }
    }
    std::vector<uint64_t> own(kBins);
    counts.download(own.data());
    std::vector<double> all(own.begin(), own.end());
    store_.mesh().model.sum_on_host(all);
    uint32_t bin = shift == 20 ? 2047 : 1023;
    for (; bin > 0 && all[bin] < room; --bin) room -= all[bin];
    prefix |= bin << shift;
  }
  return std::bit_cast<float>(prefix);
}

void TopKOptimizer::update(const UpdateScalars& scalars, const Tensor& squared_norm) {
  const float norm = squared_norm.item();
  if (!std::isfinite(norm)) return;
  Device& device = store_.device();
  for (const int group : {ParameterStore::kMatrices, ParameterStore::kVectors}) {
    const Tensor& grads = store_.groups()[group].grads;
    if (grads.count() == 0) continue;
    launch(
        device,
        kernel::Map{
            .a = grads, .out = grads, .count = grads.count(), .scale = scalars.clip_scale(norm)});
    device.convert(grads, {unsent_.groups[group], true}, grads.count());
  }
  const float threshold = find_threshold();
  for (const int group : {ParameterStore::kMatrices, ParameterStore::kVectors}) {
    const Tensor& grads = store_.groups()[group].grads;
    launch(device, kernel::Sparsify{.held = unsent_.groups[group].data<float>(),
                                    .out = grads.data<float>(),
                                    .count = grads.count(),
                                    .threshold = threshold});
  }
  UpdateScalars unclipped = scalars;
  unclipped.max_norm = 0;
  inner_->update(unclipped, squared_norm);
}

std::map<std::string, WeightArray*> TopKOptimizer::state() {
  std::map<std::string, WeightArray*> arrays = inner_->state();
  arrays[kStateName] = &unsent_;
  return arrays;
}

}  // namespace backspool
