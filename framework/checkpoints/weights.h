// Moves a model's weights to and from a Hugging Face folder, a few megabytes at a time, so that
// they are never held twice. Each rank reads and writes only its own parts.
#pragma once

#include <string>
#include <vector>

#include "framework/checkpoints/other_parts.h"
#include "framework/io/safetensors.h"
#include "framework/nn/language_model.h"
#include "framework/nn/weight_array.h"

namespace backspool {

/// Refuses files that lack one of the model's tensors or have it in another shape, and notes those
/// that it does not use. Returns the type that holds all of its matrices exactly.
DType check_tensors(const LanguageModel& model, const SafetensorsReader& files);

void load_tensors(const LanguageModel& model, const SafetensorsReader& files, WeightArray& to);

/// Writes and syncs `<stem>.safetensors`, or shards and an index when that would be large. Throws
/// Diverged at a number that is not finite. Without `one_type`, each tensor has the type of its
/// optimizer's state, which loses nothing.
void save_tensors(const LanguageModel& model, const WeightArray& from, const fs::path& folder,
                  const std::string& stem, std::optional<DType> one_type,
                  const OtherParts& others = {});

/// What a weight's magnitude may reach in a file of that type.
float largest_weight(DType dtype);

/// The weights that a store computes with, of whatever type.
std::unique_ptr<WeightArray> weights_of(const ParameterStore& store);

/// Allocates a model for inference in `arithmetic`, and fills it from files or their folder. Its
/// matrices are of the type `weights`, if that is given.
void load_for_inference(LanguageModel& model, const SafetensorsReader& files, Device& device,
                        DType arithmetic, std::optional<DType> weights = {});
inline void load_for_inference(LanguageModel& model, const fs::path& folder, Device& device,
                               DType arithmetic) {
  load_for_inference(model, SafetensorsReader(folder, "model"), device, arithmetic);
}

}  // namespace backspool
