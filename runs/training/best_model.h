#pragma once

#include "runs/loading/run_state.h"

namespace backspool {

/// The loss that a new best/ must beat: that in `last`, unless `best` was saved later and is whole.
double best_loss_so_far(const RunState& last, const fs::path& best);

}  // namespace backspool
