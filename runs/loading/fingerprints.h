// Whether a model's files are the ones that they were.
#pragma once

#include <string>

#include "framework/io/json.h"
#include "framework/io/safetensors.h"

namespace backspool {

/// Of every byte of every tensor, of their names and shapes, and of the config, however that is
/// laid out. It begins with its version, `2:`.
std::string whole_fingerprint(const SafetensorsReader& files, const Json& config);

/// Of the ends of each tensor alone, so it is quick. Runs that release 0.1 stored have this one.
std::string sampled_fingerprint(const SafetensorsReader& files);

inline bool is_sampled(std::string_view fingerprint) { return !fingerprint.starts_with("2:"); }

}  // namespace backspool
