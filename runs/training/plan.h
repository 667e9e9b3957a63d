// Everything about a run that can be found out, and refused, before anything is written.
#pragma once

#include <optional>

#include "runs/inference/model_source.h"
#include "runs/training/config.h"
#include "runs/training/data.h"
#include "runs/training/run_state.h"

namespace backspool {

struct Plan {
  TrainConfig config;  ///< Resolved.
  ModelSource model;   ///< Its folder holds the first weights, and is empty for random ones.
  TrainingData data;
  std::optional<RunState> resumed;
};

/// The config and the model alone. Data is read only if the vocabulary depends on it, and weights
/// are needed only if `part` includes them.
Plan plan_model(const Settings& settings, DataLoader& loader, ModelPart part);

Plan plan_run(const Settings& settings, DataLoader& loader);

/// Refuses the first key that has changed among those that `matters` picks.
void check_unchanged(const Settings& saved, const TrainConfig& config,
                     const std::function<bool(const Option&)>& matters, std::string_view cure);

/// Whether the key says where the data is, and so may change while the data stays the same.
inline bool names_data(std::string_view key) {
  return key == "dataset" || key == "val_dataset" || key == "tokenizer";
}

/// Refuses data that has not the `fingerprint` of the saved run's, and names the likely cause.
void check_same_data(const Settings& saved, std::string_view fingerprint, const Plan& plan,
                     std::string_view cure);

}  // namespace backspool
