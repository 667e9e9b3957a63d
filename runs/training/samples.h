// The samples that a run draws as it goes.
#pragma once

#include "runs/generating/sampling.h"
#include "runs/training/plan.h"

namespace backspool {

/// How each of them begins in samples.txt, before its step.
constexpr std::string_view kSampleHeading = "=== step ";

/// As `SampleOptions::request_for`. In a run on conversations, the prompt is a user's message, and
/// by default that of the first held-out one.
GenerationRequest request_in_run(SampleOptions options, const Plan& plan);

/// Refuses a `sample_prompt` that the model cannot take.
GenerationRequest sample_request(const Plan& plan);

/// Draws from the model as it is after `step` updates. All ranks call it together.
std::string draw_sample(const Plan& plan, const LanguageModel& model, int64_t step);

}  // namespace backspool
