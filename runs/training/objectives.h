// From a run's keys to its objective.
#pragma once

#include "framework/engine/next_token.h"
#include "runs/training/learner.h"
#include "runs/training/plan.h"

namespace backspool {

/// The plan must outlive what this makes. Any `rows` replace its training rows.
ObjectiveMaker objective_of(const Plan& plan, NextToken::Rows rows = {});

/// For a dry run: full batches of zeros, for each of so many ranks.
ObjectiveMaker stand_in_objective(const TrainConfig& config, const DecoderSpec& spec, int ranks);

}  // namespace backspool
