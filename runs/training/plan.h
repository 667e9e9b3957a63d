// Everything about a run that can be found out, and refused, before anything is written.
#pragma once

#include <optional>
#include <set>

#include "runs/datasets/data.h"
#include "runs/feedback/pairs.h"
#include "runs/feedback/prompts.h"
#include "runs/loading/model_source.h"
#include "runs/loading/run_state.h"
#include "runs/training/config.h"

namespace backspool {

struct Plan {
  TrainConfig config;  ///< Resolved.
  ModelSource model;   ///< Its folder holds the first weights, and is empty for random ones.
  TrainingData data;
  std::optional<RunState> resumed;
  std::set<std::string> chosen;       ///< The keys that were not set, and that it chooses.
  bool saves_at_evaluations = false;  ///< `checkpoint_interval` follows a chosen `eval_interval`.
  // What the objective needs, beyond `data`.
  std::shared_ptr<const PairSplits> pairs;
  std::shared_ptr<const PromptSplits> prompts;
  ModelSource frozen;  ///< Its teacher or its reference.

  /// How many pairs or prompts a split has.
  int64_t groups(bool is_held_out) const;
  /// Whether an update is a number of examples, which are packed for it alone.
  bool packs_updates() const { return config.examples_per_update && data.conversations; }
  /// With the rows' padding; but if it packs its updates, the mean of their examples' tokens.
  /// Replies that are still to be drawn count at their longest.
  int64_t tokens_per_update() const;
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
