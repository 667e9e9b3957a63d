#include "runs/training/batches.h"

#include "framework/core/random.h"

namespace backspool {
namespace {

std::shared_ptr<const BatchSource> windows_of(const TokenStream& tokens, const Plan& plan,
                                              std::string_view purpose) {
  return std::make_shared<Windows>(tokens, plan.config.shape.block_size,
                                   random_key(plan.config.seed, purpose));
}

}  // namespace

std::shared_ptr<const BatchSource> training_batches(const Plan& plan, std::string_view purpose) {
  const std::vector<double> weights = plan.config.entry_weights();
  if (weights.empty()) return windows_of(plan.data.train, plan, purpose);
  std::shared_ptr<const BatchSource> mixed;
  double total = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] == 0) continue;
    auto own = windows_of(plan.data.entries[i], plan, fmt::format("{} {}", purpose, i));
    total += weights[i];
    mixed = mixed ? std::make_shared<Mixture>(own, weights[i] / total, mixed) : own;
  }
  return mixed;
}

std::shared_ptr<const BatchSource> validation_batches(const Plan& plan) {
  return windows_of(plan.data.validation, plan, "evaluation");
}

}  // namespace backspool
