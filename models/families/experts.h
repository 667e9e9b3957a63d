// What the families with experts share.
#pragma once

#include "models/families/llama.h"

namespace backspool {

/// `count` and `used` are the config's values, and `own` has the defaults and all else.
ExpertsSpec experts_in(const Json& count, const Json& used, ExpertsSpec own);
/// transformers reads the number of experts under either of two names.
Json expert_count_in(const Json& config);

/// Both matrices of the experts of the module `theirs`. They are written fused, as transformers 5
/// holds them, and are also read from three tensors for each expert.
void name_experts(const ExpertsSpec& experts, const std::string& theirs, TensorNames& names);

/// Adds their keys. llama.cpp's networks have the same experts in every layer, and normalise their
/// weights, so this refuses any other model.
GgufNetwork with_experts(GgufNetwork network, const DecoderSpec& spec);

}  // namespace backspool
