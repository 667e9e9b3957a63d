// The rows that a run trains on, and those by which it measures itself.
#pragma once

#include <memory>
#include <string_view>

#include "framework/engine/batch_source.h"
#include "runs/training/plan.h"

namespace backspool {

/// Each `purpose` has an order of its own.
std::shared_ptr<const BatchSource> training_batches(const Plan& plan,
                                                    std::string_view purpose = "batches");
std::shared_ptr<const BatchSource> validation_batches(const Plan& plan);

}  // namespace backspool
