// How much memory a run needs, before it takes any.
#pragma once

#include "models/decoder_spec.h"
#include "runs/training/plan.h"

namespace backspool {

/// One rank's peak of tensor memory on such a device, found by a dry run.
int64_t training_bytes(const TrainConfig& config, const DecoderSpec& spec, const DeviceInfo& device,
                       int ranks, int rank);

/// Settles `recompute: auto`, and lowers a chosen `batch_size`, so that all of so many ranks fit.
/// If nothing does, `check_memory` will say so. All ranks call it together.
void fit_to_memory(Plan& plan, int ranks);

/// Throws OutOfMemory if this rank cannot fit, naming the settings that would.
void check_memory(const TrainConfig& config, const DecoderSpec& spec, const DeviceInfo& device);

}  // namespace backspool
