// What an optimizer does to one weight. Every place that runs an update wraps these same structs
// and compiles them without contraction into fused multiply-adds, so all agree to the bit.
#pragma once

#include <cmath>
#include <cstdint>

#include "framework/core/portable.h"

namespace backspool {

/// The numbers that hold for every weight in one update.
struct UpdateScalars {
  float learning_rate = 0;
  float beta1 = 0;  ///< Also SGD's momentum.
  float beta2 = 0;
  float eps = 0;
  float correction1 = 1;      ///< 1 / (1 - beta1^step), with steps counted from 1.
  float correction2 = 1;      ///< 1 / sqrt(1 - beta2^step).
  float max_norm = 0;         ///< The gradient is clipped to this global norm; 0 is off.
  uint32_t rounding_key = 0;  ///< This update's part of each stochastic rounding's counter.

  /// What gradients are multiplied by, as in torch.nn.utils.clip_grad_norm_.
  BACKSPOOL_PORTABLE float clip_scale(float squared_norm) const {
    const float scale = max_norm / (sqrtf(squared_norm) + 1e-6F);
    return max_norm > 0 && scale < 1 ? scale : 1.0F;
  }
};

/// torch.optim.AdamW.
struct AdamWRule {
  static constexpr int kStates = 2;
  BACKSPOOL_PORTABLE static void apply(const UpdateScalars& s, float decay, float grad,
                                       float& weight, float& mean, float& square) {
    mean = s.beta1 * mean + (1 - s.beta1) * grad;
    square = s.beta2 * square + (1 - s.beta2) * grad * grad;
    const float step = s.learning_rate * s.correction1 * mean;
    weight =
        weight * (1 - s.learning_rate * decay) - step / (sqrtf(square) * s.correction2 + s.eps);
  }
};

/// torch.optim.SGD with momentum; the decay is added to the gradient.
struct SgdRule {
  static constexpr int kStates = 1;
  BACKSPOOL_PORTABLE static void apply(const UpdateScalars& s, float decay, float grad,
                                       float& weight, float& velocity, float& /*unused*/) {
    velocity = s.beta1 * velocity + (grad + decay * weight);
    weight -= s.learning_rate * velocity;
  }
};

/// torch.optim.Adagrad; the decay is added to the gradient.
struct AdagradRule {
  static constexpr int kStates = 1;
  BACKSPOOL_PORTABLE static void apply(const UpdateScalars& s, float decay, float grad,
                                       float& weight, float& square, float& /*unused*/) {
    grad += decay * weight;
    square += grad * grad;
    weight -= s.learning_rate * grad / (sqrtf(square) + s.eps);
  }
};

/// One element of a sparse gradient.
struct SparseEntry {
  uint32_t index;
  float value;
};

enum class UpdateRule : uint8_t { adamw, sgd, adagrad };

/// Calls `visitor` with the struct that `rule` names.
template <class Visitor>
auto visit_rule(UpdateRule rule, Visitor&& visitor) {
  switch (rule) {
    case UpdateRule::adamw:
      return visitor(AdamWRule{});
    case UpdateRule::sgd:
      return visitor(SgdRule{});
    case UpdateRule::adagrad:
      return visitor(AdagradRule{});
  }
  __builtin_unreachable();
}

}  // namespace backspool
