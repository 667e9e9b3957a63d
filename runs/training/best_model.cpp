#include "runs/training/best_model.h"

#include <cmath>

#include "framework/checkpoints/checkpoint.h"
#include "framework/core/error.h"

namespace backspool {

double best_loss_so_far(const RunState& last, const fs::path& best) {
  const fs::path folder = current_version(best);
  double loss = last.best_val_loss;
  try {
    const double own = is_checkpoint(folder) ? RunState::read(folder).best_val_loss : loss;
    if (!std::isnan(own) && !(own >= loss)) {
      verify_checkpoint(folder, true);
      loss = own;
    }
  } catch (const InputError&) {  // A damaged one is better replaced.
    loss = last.best_val_loss;
  }
  // Only the first rank has verified it.
  return Group::world().from_first(loss == last.best_val_loss ? 0 : 1) == 0 ? last.best_val_loss
                                                                            : loss;
}

}  // namespace backspool
