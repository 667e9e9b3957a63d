#pragma once

#include "runs/training/plan.h"
#include "runs/training/run_folder.h"

namespace backspool {

/// Trains to `max_iters`, with logs, evaluations and checkpoints. Nothing is written until the
/// model is ready. When asked to stop, it saves and throws Stopped.
RunState run_training(const Plan& plan, FolderLock& lock);

}  // namespace backspool
