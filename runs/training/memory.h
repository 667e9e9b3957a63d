// How much memory a run needs, before it takes any.
#pragma once

#include "models/decoder_spec.h"
#include "runs/training/config.h"

namespace backspool {

/// One rank's peak of tensor memory on such a device, found by a dry run.
int64_t training_bytes(const TrainConfig& config, const DecoderSpec& spec, const DeviceInfo& device,
                       int ranks, int rank);

/// Throws OutOfMemory if this rank cannot fit, naming the settings that would.
void check_memory(const TrainConfig& config, const DecoderSpec& spec, const DeviceInfo& device);

}  // namespace backspool
