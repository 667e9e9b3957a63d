// The paths in a run's best/ and step_N/, which people publish.
#pragma once

#include "runs/loading/run_state.h"

namespace backspool {

/// Without what only concerns this machine. A path becomes relative to the working directory, or
/// outside it a bare name, and a URL loses its user and its query.
RunState for_publishing(RunState state);

/// Takes those paths back from the config.yaml beside a best/ or step_N/, if it is still there.
void restore_paths(Settings& config, const fs::path& checkpoint);

/// Python writes its lists to datasets/ in the folder of a run or a sweep. Finds them again, if
/// that folder has moved.
void follow_own_datasets(Settings& config, const fs::path& checkpoint);

}  // namespace backspool
