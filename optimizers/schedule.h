#pragma once

#include <cstdint>

#include "framework/core/update_rules.h"
#include "framework/nn/parameter.h"

namespace backspool {

/// A linear warm-up to `peak`, then a fall to `floor` at `decay_iters`.
struct Schedule {
  /// Half a cosine; a line; or warmup-stable-decay, a line over only the last `cooldown_fraction`.
  enum class Curve : uint8_t { cosine, linear, wsd };

  double peak = 6e-4, floor = 6e-5;
  int64_t warmup_iters = 0, decay_iters = 0;
  bool decays = true;  ///< Otherwise the rate is always `peak`.
  Curve curve = Curve::cosine;
  double cooldown_fraction = 0.6;

  double rate_at(int64_t iter) const;
};

/// What an update does with the parameters of one role.
struct Treatment {
  bool uses_muon = false;  ///< In place of the elementwise rule.
  float rate_factor = 1, weight_decay = 0;

  bool operator==(const Treatment&) const = default;
};

struct OptimizerSettings {
  UpdateRule rule = UpdateRule::adamw;
  double beta1 = 0.9, beta2 = 0.95, eps = 1e-8;
  double weight_decay = 0.1;  ///< Of matrices only.
  double grad_clip = 1;       ///< The largest global norm; 0 is off.
  /// Whether `Role::matrix` is left to a MuonOptimizer. No other role then decays.
  bool uses_muon = false;
  double muon_momentum = 0.95;
  /// Each multiplies the update's rate: for embeddings, for Muon, and for the rest.
  double embedding_factor = 1, muon_factor = 1, other_factor = 1;
  uint64_t seed = 0;  ///< Of stochastic rounding.

  Treatment treatment_of(Role role) const;
  /// For update number `iter`, counted from 0.
  UpdateScalars scalars(int64_t iter, double rate) const;
};

}  // namespace backspool
