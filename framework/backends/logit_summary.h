#pragma once

#include <cmath>

#include "framework/core/portable.h"

namespace backspool {

/// All that a loss needs to know of some of a row's logits.
struct LogitSummary {
  float max;      ///< The largest.
  float sum_exp;  ///< The sum of exp(logit - max).
  float target;   ///< The target's logit, or 0 if it is not among these.
  float argmax;   ///< The class of the first largest. Classes are below 2^24, so it is exact.

  /// Of `parts` summaries that lie `stride` apart, in the order of their classes.
  BACKSPOOL_PORTABLE static LogitSummary joined(const LogitSummary* part, int64_t parts,
                                                int64_t stride) {
    LogitSummary all = *part;
    for (int64_t i = 1; i < parts; ++i) {
      const LogitSummary& next = part[i * stride];
      const float max = fmaxf(all.max, next.max);
      all = {max, all.sum_exp * expf(all.max - max) + next.sum_exp * expf(next.max - max),
             all.target + next.target, next.max > all.max ? next.argmax : all.argmax};
    }
    return all;
  }
};

}  // namespace backspool
