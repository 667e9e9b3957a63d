// How much memory a run needs, before it takes any.
#pragma once

#include "cli/training/config.h"
#include "models/decoder_spec.h"

namespace backspool::cli {

/// One rank's peak of tensor memory on such a device, found by a dry run.
int64_t training_bytes(const TrainConfig& config, const DecoderSpec& spec, const DeviceInfo& device,
                       int ranks, int rank);

/// Throws OutOfMemory if this rank cannot fit, naming the settings that would.
void check_memory(const TrainConfig& config, const DecoderSpec& spec, const DeviceInfo& device);

}  // namespace backspool::cli
