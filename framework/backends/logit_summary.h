#pragma once

#include <cmath>

#include "framework/core/portable.h"

namespace backspool {

/// All that a loss needs to know of some of a row's logits.
struct LogitSummary {
  float top;        ///< The largest.
  float total;      ///< The sum of exp(logit - top).
  float target;     ///< The target's logit, or 0 if it is not among these.
  float likeliest;  ///< The class of the first largest. Classes are below 2^24, so it is exact.

  /// Of `parts` summaries that lie `stride` apart, in the order of their classes.
  BACKSPOOL_PORTABLE static LogitSummary joined(const LogitSummary* part, int64_t parts,
                                                int64_t stride) {
    LogitSummary all = *part;
    for (int64_t i = 1; i < parts; ++i) {
      const LogitSummary& next = part[i * stride];
      const float top = fmaxf(all.top, next.top);
      all = {top, all.total * expf(all.top - top) + next.total * expf(next.top - top),
             all.target + next.target, next.top > all.top ? next.likeliest : all.likeliest};
    }
    return all;
  }
};

}  // namespace backspool
