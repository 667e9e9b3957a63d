// From a run's keys to its objective: its data, any second model, and the object that trains.
#pragma once

#include "framework/engine/next_token.h"
#include "runs/training/learner.h"
#include "runs/training/plan.h"

namespace backspool {

/// Opens the teacher or the reference of a plan whose own model is known, as far as `part` says.
void open_frozen_model(Plan& plan, ModelPart part);

/// Refuses an objective that the other keys do not allow.
void check_objective_keys(const TrainConfig& config);
/// The same, and one that its models do not.
void check_objective(const Plan& plan);

/// Reads the plan's pairs or prompts. Returns the `block_size` that would hold all that are kept.
int64_t load_groups(Plan& plan);

/// The plan must outlive what this makes. Any `rows` replace its training rows.
ObjectiveMaker objective_of(const Plan& plan, NextToken::Rows rows = {});

/// For a dry run: full batches of zeros, for each of so many ranks.
ObjectiveMaker stand_in_objective(const TrainConfig& config, const DecoderSpec& spec, int ranks);

}  // namespace backspool
