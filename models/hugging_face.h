// A decoder as transformers knows it: its config.json and the names of its weights.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "framework/nn/language_model.h"
#include "models/decoder_spec.h"

namespace backspool {

/// Reads config.json in a model folder. Refuses, by name, any setting that would change the output
/// and is not supported.
DecoderSpec read_spec(const std::filesystem::path& folder);

std::string config_json(const DecoderSpec& spec, DType dtype);

std::vector<StoredTensor> stored_tensors(const DecoderSpec& spec, const ParameterStore& store);

}  // namespace backspool
