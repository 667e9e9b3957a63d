#pragma once

#include <cstdint>

#include "framework/core/update_rules.h"

namespace backspool {

/// A linear warm-up to `peak`, then half a cosine down to `floor` at `decay_iters`.
struct Schedule {
  double peak = 6e-4, floor = 6e-5;
  int64_t warmup_iters = 0, decay_iters = 0;
  bool decays = true;  ///< Otherwise the rate is always `peak`.

  double rate_at(int64_t iter) const;
};

struct OptimizerSettings {
  UpdateRule rule = UpdateRule::adamw;
  double beta1 = 0.9, beta2 = 0.95, eps = 1e-8;
  double weight_decay = 0.1;  ///< Of matrices only.
  double grad_clip = 1;       ///< The largest global norm; 0 is off.

  /// For update number `iter`, counted from 0.
  UpdateScalars scalars(int64_t iter, double rate) const;
};

}  // namespace backspool
