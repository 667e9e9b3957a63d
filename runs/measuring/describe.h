// What a model or a run is, and how much memory it needs, found without loading or running it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "framework/backends/devices.h"
#include "models/decoder_spec.h"
#include "runs/settings.h"

namespace backspool {

/// Every back end and plug-in, each with its devices or with why it cannot be used here.
std::vector<BackendStatus> survey_machine();

struct Footprint {
  DecoderSpec spec;
  int64_t parameters = 0, active_parameters = 0;
  std::optional<int64_t> tokens_per_update;  ///< Of a run.
  std::optional<int64_t> cache_bytes;  ///< Of one sequence, on one rank that has all the model.
  std::vector<int64_t> rank_bytes;     ///< Each rank's peak.
  std::string purpose;                 ///< Such as "to train on cpu".
};

/// The first setting that only training uses, or null.
const Setting* training_key_in(const Settings& settings);

/// `name` is a MODEL to sample from, a config to train, or empty to train by the
/// overrides alone. With `ranks` of 1, there are as many as this job has, or as the settings need.
Footprint describe(const std::string& name, const Settings& overrides, int64_t ranks);

}  // namespace backspool
