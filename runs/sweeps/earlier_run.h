// What an earlier call of a sweep left in a run's folder.
#pragma once

#include "runs/sweeps/grid.h"
#include "runs/sweeps/outcome.h"

namespace backspool {

/// The config.yaml of a run that has begun.
TrainConfig saved_config(const fs::path& run_dir);

/// The configs of the runs in a sweep's folder, if release 0.1 began it.
std::vector<Settings> configs_from_first_release(const fs::path& folder);

/// Whether the run has begun, and is now to be longer than it was planned.
bool is_extended(const SweepRun& run);

/// Those that start the run, or resume it.
Settings settings_to_go_on(const SweepRun& run, const Outcome& earlier);

/// Where the base of the run's adapter is now, as it may have moved; empty without an adapter.
std::string base_of(const SweepRun& run);

/// Refuses a folder whose run had another config, other data or other first weights. Where a run
/// ran, and with how much memory, may change, and its length may grow.
void check_earlier_run(const SweepRun& run);

}  // namespace backspool
