// How long the parts of a run take, found by doing each a few times.
#pragma once

#include <vector>

#include "runs/training/plan.h"
#include "runs/training/run_folder.h"

namespace backspool {

/// In seconds.
struct RunTimes {
  /// Something that a run stops for, at each multiple of `interval` and at its end.
  struct Pause {
    const int64_t* interval;  ///< In the plan, which may yet choose another.
    double seconds;
  };

  /// The time of so many updates after the first `done`, with their pauses.
  double time_of(int64_t updates, int64_t done) const;
  /// The most updates after the first `done` that fit in `seconds`.
  int64_t updates_in(double seconds, int64_t done) const;

  double start = 0, update = 0;
  std::vector<Pause> pauses;
};

/// Takes a few hundredths of `budget` seconds, or as long as each part needs. It saves into
/// out_dir, which it locks for that, and leaves nothing there. All ranks call it together.
RunTimes calibrate(const Plan& plan, double budget, FolderLock& lock);

}  // namespace backspool
