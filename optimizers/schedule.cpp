#include "optimizers/schedule.h"

#include <cmath>
#include <numbers>

#include "framework/core/random.h"

namespace backspool {

double Schedule::rate_at(int64_t iter) const {
  if (!decays) return peak;
  if (iter < warmup_iters)
    return peak * static_cast<double>(iter + 1) / static_cast<double>(warmup_iters + 1);
  if (iter >= decay_iters) return floor;
  const double done =
      static_cast<double>(iter - warmup_iters) / static_cast<double>(decay_iters - warmup_iters);
  switch (curve) {
    case Curve::cosine:
      return floor + (peak - floor) * (1 + std::cos(std::numbers::pi * done)) / 2;
    case Curve::linear:
      return floor + (peak - floor) * (1 - done);
    case Curve::wsd:
      const double left = 1 - static_cast<double>(iter) / static_cast<double>(decay_iters);
      return floor + (peak - floor) * std::min(left / cooldown_fraction, 1.0);
  }
  __builtin_unreachable();
}

Treatment OptimizerSettings::treatment_of(Role role) const {
  const auto treated = [&](double factor, bool decays, bool by_muon = false) {
    return Treatment{by_muon, static_cast<float>(factor),
                     decays ? static_cast<float>(weight_decay) : 0};
  };
  switch (role) {
    case Role::embedding:
      return treated(embedding_factor, !uses_muon);
    case Role::head:
      return treated(other_factor, !uses_muon);
    case Role::matrix:
      return treated(uses_muon ? muon_factor : other_factor, true, uses_muon);
    case Role::vector:
      return treated(other_factor, false);
  }
  __builtin_unreachable();
}

UpdateScalars OptimizerSettings::scalars(int64_t iter, double rate) const {
  // The corrections use the betas as the rule sees them, rounded to float32.
  const auto fading = [&](double beta) {
    return 1 - std::pow(double{static_cast<float>(beta)}, iter + 1);
  };
  return {.learning_rate = static_cast<float>(rate),
          .beta1 = static_cast<float>(beta1),
          .beta2 = static_cast<float>(beta2),
          .eps = static_cast<float>(eps),
          .correction1 = static_cast<float>(1 / fading(beta1)),
          .correction2 = static_cast<float>(1 / std::sqrt(fading(beta2))),
          .max_norm = static_cast<float>(grad_clip),
          .rounding_key = static_cast<uint32_t>(random_bits(random_key(seed, "rounding"), iter))};
}

}  // namespace backspool
