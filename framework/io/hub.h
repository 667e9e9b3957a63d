// Models and data from the Hugging Face hub, kept in the cache that its own clients use.
// HF_HOME, HF_TOKEN and their like mean what they mean there.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "framework/io/files.h"

namespace backspool {

/// How much of a model is needed. Each includes those before it.
enum class ModelPart : uint8_t { config, tokenizer, weights };

/// Whether `name` has the form "owner/model" or "model", perhaps with "@revision" after it.
bool is_hub_name(std::string_view name);

/// The cached folder of a model or an adapter, downloading what it lacks.
fs::path fetch_model(const std::string& name, ModelPart part);

/// "owner/model@commit", given a name and the folder that it was fetched into.
std::string pinned_name(const std::string& name, const fs::path& folder);

/// Downloads those of a dataset's files that `choose` returns, and gives the cached folder that has
/// them. `name` is "owner/dataset", perhaps with "@revision". The paths are relative.
fs::path fetch_dataset(const std::string& name,
                       const std::function<std::vector<fs::path>(std::vector<fs::path>)>& choose);

/// The cached copy of a file, which keeps its name.
fs::path fetch_url(const std::string& url);

}  // namespace backspool
