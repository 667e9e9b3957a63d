// How `epochs`, `max_tokens` and `max_minutes` become a number of updates.
#pragma once

#include "runs/training/plan.h"
#include "runs/training/run_folder.h"

namespace backspool {

bool is_length_key(std::string_view key);

/// Of the four keys for a run's length, keeps the last that `settings` gives, so that a command
/// line or a config replaces its base's choice. `max_iters` leaves the others, which it may record.
/// A resumed run whose key is as it was in `saved` keeps that run's `max_iters`.
void keep_last_length(TrainConfig& config, const Settings& settings,
                      const TrainConfig* saved = nullptr);

/// Sets `max_iters` from `epochs` or `max_tokens`, if it has no value yet.
void count_length(Plan& plan);

/// The same from `max_minutes`, by a calibration with a model that is then dropped. The run itself
/// is therefore the one that `max_iters` would give.
void time_length(Plan& plan, FolderLock& lock);

}  // namespace backspool
