// Moves a model's weights to and from a Hugging Face folder, a few megabytes at a time, so that
// they are never held twice.
#pragma once

#include <filesystem>

#include "framework/nn/language_model.h"

namespace backspool {

/// The type that holds all of a folder's matrices exactly.
DType stored_dtype(const std::filesystem::path& folder);

/// Fills an allocated model, master weights and working copy alike. Refuses a folder that lacks
/// one of the model's tensors or has it in another shape.
void load_weights(LanguageModel& model, const std::filesystem::path& folder);

/// Writes config.json and model.safetensors (shards and an index when large) into a folder that
/// exists. Syncing the folder and putting it in place are up to the caller.
void save_model(const LanguageModel& model, const std::filesystem::path& folder, DType dtype);

}  // namespace backspool
