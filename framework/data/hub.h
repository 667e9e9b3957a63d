// Models and data from the Hugging Face hub, kept in the cache that its own clients use.
// HF_HOME, HF_HUB_CACHE, HF_TOKEN, HF_ENDPOINT and HF_HUB_OFFLINE mean what they mean there.
#pragma once

#include <cstdint>
#include <string>

#include "framework/data/files.h"

namespace backspool {

/// How much of a model is needed. Each includes those before it.
enum class ModelPart : uint8_t { config, tokenizer, weights };

/// Whether `name` has the form "owner/model" or "model".
bool is_hub_name(std::string_view name);

/// The cached folder of a model, downloading what it lacks.
fs::path fetch_model(const std::string& name, ModelPart part);

/// The cached copy of a file, which keeps its name.
fs::path fetch_url(const std::string& url);

}  // namespace backspool
