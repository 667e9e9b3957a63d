#pragma once

#include "framework/generation/scheduler.h"

namespace backspool {

struct GenerationTimes {
  double first_token_seconds = 0;  ///< The median over the samples.
  double output_tokens_per_s = 0;  ///< From the start to the end.
  /// From when every sample has a token until the first ends; 0 if there is no such time.
  double decode_tokens_per_s = 0;
};

/// Submits the requests at once to an idle scheduler, and runs them to their ends.
GenerationTimes time_generation(Scheduler& scheduler, std::span<const GenerationRequest> requests);

}  // namespace backspool
