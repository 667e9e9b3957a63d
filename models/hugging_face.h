// A decoder as transformers knows it: its config.json and the names of its weights.
#pragma once

#include <string>
#include <vector>

#include "framework/io/json.h"
#include "framework/io/safetensors.h"
#include "framework/nn/language_model.h"
#include "models/decoder_spec.h"
#include "models/families/tensor_names.h"

namespace backspool {

/// From a config.json. Refuses, by name, any setting that would change the output and is not
/// supported.
DecoderSpec spec_from_config(const Json& config);

/// One id or a list of them, as `eos_token_id` may be.
std::vector<int32_t> token_ids_in(const Json& value);

/// The config.json that the spec was read from, with what has changed since.
std::string config_json(const DecoderSpec& spec, DType dtype);

std::vector<NamedTensor> named_tensors(const DecoderSpec& spec, const ParameterStore& store);
std::vector<StoredTensor> stored_tensors(const DecoderSpec& spec, const ParameterStore& store);

/// Whether the files hold a head that differs from the embedding. transformers then does not tie
/// the two, whatever config.json says.
bool stores_own_head(const DecoderSpec& spec, const SafetensorsReader& files);

}  // namespace backspool
