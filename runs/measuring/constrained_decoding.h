// What schemas cost a batch that is decoding.
#pragma once

#include "framework/generation/scheduler.h"
#include "framework/tokenizer/tokenizer.h"

namespace backspool {

/// `schemas` is JSON Lines, each a schema or an object with a `schema`. Each request gets the next
/// that is not refused. Returns named figures.
std::vector<std::pair<std::string, double>> time_constrained_decoding(
    Scheduler& scheduler, std::vector<GenerationRequest> requests, const fs::path& schemas,
    const std::shared_ptr<const Tokenizer>& tokenizer, int64_t vocab_size, int64_t rounds);

}  // namespace backspool
