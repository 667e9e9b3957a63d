// A file of prompts: JSON Lines, each with a `prompt` or `messages`, and any options of its own.
#pragma once

#include "runs/generating/sampling.h"

namespace backspool {

/// A request for each line that is not blank. Without a seed of its own, the nth has `common`'s
/// plus n. A refusal names the line.
std::vector<GenerationRequest> read_requests(const std::string& file, SampleOptions common,
                                             const ModelSource& source);

}  // namespace backspool
