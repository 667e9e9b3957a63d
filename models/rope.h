#pragma once

#include <vector>

#include "models/decoder_spec.h"

namespace backspool {

/// The angle per position of each rotated pair in a head. Empty for learned positions.
std::vector<float> rope_frequencies(const DecoderSpec& spec);

}  // namespace backspool
