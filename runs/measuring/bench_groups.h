// Times an update on pairs or prompts of random tokens.
#pragma once

#include "runs/measuring/bench.h"
#include "runs/training/plan.h"

namespace backspool {

/// Gives the plan one update's worth of them, and a `block_size` that holds each.
void invent_groups(Plan& plan, const BenchOptions& options);

BenchResults bench_groups(const Plan& plan, const BenchOptions& options);

}  // namespace backspool
