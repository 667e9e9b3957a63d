// The rows that a run trains on, and those by which it measures itself.
#pragma once

#include <memory>

#include "framework/engine/batch_source.h"
#include "runs/training/plan.h"

namespace backspool {

std::shared_ptr<const BatchSource> training_batches(const Plan& plan);

/// For an estimate of the loss, which reads their first `count` rows. If the plan packs its
/// updates, they hold `count` examples, in fewer rows.
std::shared_ptr<const BatchSource> training_sample(const Plan& plan, int64_t count);
std::shared_ptr<const BatchSource> validation_sample(const Plan& plan, int64_t count);

}  // namespace backspool
