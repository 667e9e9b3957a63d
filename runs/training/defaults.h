// What a run that starts from a model chooses, for the keys that are not set.
#pragma once

#include <string>

#include "runs/training/plan.h"

namespace backspool {

/// `settings`, and then the rates and the length of a fine-tune, as far as it lacks them.
Settings with_fine_tuning_defaults(Settings settings, bool is_lora, const ObjectiveSpec& objective);

/// The keys that a new fine-tune with these settings chooses.
std::set<std::string> keys_to_choose(const Settings& settings);

/// Loads the plan's data, under a `block_size` that holds its longest conversation.
void load_fitted_data(Plan& plan, DataLoader& loader);

/// Chooses `examples_per_update`, `eval_iters` and `batch_size` to suit the data, if the plan has
/// any, and the device. `ranks` share the work.
void choose_batches(Plan& plan, int ranks);

/// Chooses how often a run of so many updates evaluates and logs.
void choose_intervals(Plan& plan, int64_t updates);

/// A line that says what was chosen; empty if nothing was.
std::string choices_of(const Plan& plan);

/// Whether a resumed fine-tune keeps the key's value, which other runs set anew each time.
bool is_chosen_once(std::string_view key);

/// Of the config of a run that release 0.1 began: its values of the keys that a fine-tune would
/// now choose. None if it is no fine-tune.
Settings unchosen_keys_of(Settings saved);

}  // namespace backspool
