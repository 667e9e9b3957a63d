#pragma once

#include "cli/training/plan.h"
#include "cli/training/run_folder.h"

namespace backspool::cli {

/// Trains to `max_iters`, with logs, evaluations and checkpoints. Nothing is written until the
/// model is ready. After Ctrl-C or SIGTERM it saves, and throws Interrupted.
RunState run_training(const Plan& plan, FolderLock& lock, Echo echo);

/// Refuses a run whose checkpoints would not fit on its disk.
void check_disk(const Plan& plan);

}  // namespace backspool::cli
