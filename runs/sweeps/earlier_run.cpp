#include "runs/sweeps/earlier_run.h"

#include <algorithm>
#include <array>

#include "framework/checkpoints/checkpoint.h"
#include "offload/fpga/cards.h"
#include "runs/settings/config_file.h"
#include "runs/training/defaults.h"
#include "runs/training/length.h"
#include "runs/training/run_folder.h"

namespace backspool {
namespace {

/// Their defaults follow from the length, and an extended run keeps the values that it began with.
constexpr std::array<std::string_view, 2> kScheduleKeys = {"warmup_iters", "lr_decay_iters"};

bool is_given(const SweepRun& run, std::string_view key) {
  return std::ranges::any_of(run.settings,
                             [&](const Setting& s) { return canonical_key(s.key) == key; });
}

bool has_begun(const TrainConfig& config) {
  return !config.overwrite && fs::exists(fs::path(config.out_dir) / "config.yaml");
}

std::optional<RunState> last_state(const fs::path& run_dir) {
  const fs::path last = current_version(run_dir / "last");
  return is_checkpoint(last) ? std::optional(RunState::read(last)) : std::nullopt;
}

std::string saved_fingerprint(const fs::path& run_dir) try {
  const std::optional<RunState> last = last_state(run_dir);
  return last ? last->data_fingerprint : Outcome::read(run_dir).data_fingerprint;
} catch (const InputError&) {  // A damaged run is refused later, if the sweep still has it.
  return "";
}

}  // namespace

TrainConfig saved_config(const fs::path& run_dir) {
  return TrainConfig::from(read_config_file(run_dir / "config.yaml").settings);
}

std::vector<Settings> configs_from_first_release(const fs::path& folder) {
  std::vector<Settings> configs;
  std::error_code missing;
  for (const fs::path& run : fs::directory_iterator(folder, missing)) {
    if (!fs::exists(run / "metrics.jsonl", missing) || !is_present(run / "config.yaml")) continue;
    Settings saved = read_config_file(run / "config.yaml").settings;
    // That release had no such key. A run gains it when it is resumed, and its data then tells.
    if (std::ranges::count(saved, "examples_per_update", &Setting::key) == 0 ||
        tells_of_old_splits(saved_fingerprint(run)))
      configs.push_back(std::move(saved));
  }
  return configs;
}

bool is_extended(const SweepRun& run) {
  const TrainConfig& config = run.plan.config;
  if (!has_begun(config)) return false;
  const TrainConfig saved = saved_config(config.out_dir);
  return config.max_iters ? config.max_iters > saved.max_iters
                          : saved.max_minutes && config.max_minutes > saved.max_minutes;
}

Settings settings_to_go_on(const SweepRun& run, const Outcome& earlier) {
  Settings settings = run.settings;
  settings.push_back({"resume", {"auto"}});
  if (last_state(run.plan.config.out_dir)) settings.push_back({"base_model", {base_of(run)}});
  if (const ObjectiveSpec& objective = run.plan.config.objective; !objective.frozen_name().empty())
    settings.push_back({objective.frozen_key(), {objective.frozen_name()}});  // It may have moved.
  // A schedule that has ended at a rate of 0 would teach nothing more, so it is stretched.
  if (earlier.extended_from > 0 && run.plan.config.min_lr == 0 && !is_given(run, "lr_decay_iters"))
    settings.push_back({"lr_decay_iters", {}});
  return settings;
}

std::string base_of(const SweepRun& run) {
  return run.plan.config.lora_rank > 0 ? run.plan.model.lora.base : "";
}

void check_earlier_run(const SweepRun& run) {
  constexpr std::string_view kCure = "restore it, choose another out_dir, or add --overwrite";
  Plan plan = run.plan;
  TrainConfig& config = plan.config;
  config.resume = "auto";
  config.runtime.find();
  if (config.offload == "fpga") const offload::Xclbin found(config.offload_settings().xclbin);
  RunFolder::check(plan);
  if (!fs::exists(fs::path(config.out_dir) / "config.yaml"))
    RunFolder::check_absent(fs::path(config.out_dir) / "samples.txt");
  if (!has_begun(config)) return;

  const Outcome earlier = Outcome::read(config.out_dir);
  std::string first_weights = earlier.model_fingerprint;
  if (first_weights.empty())
    first_weights = last_state(config.out_dir).value_or(RunState()).first_weights;
  const std::string frozen_weights =
      plan.frozen.weights ? last_state(config.out_dir).value_or(RunState()).frozen_weights : "";
  const bool grows = is_extended(run);
  const bool is_timed = !config.max_iters;
  const auto matters = [&](const Option& key) {
    if (key.name == "checkpoint_interval" || key.name == "reward_timeout" || names_data(key.name))
      return false;
    if (key.name == config.objective.frozen_key() && !frozen_weights.empty()) return false;
    if (key.name == "init_from" && config.starts_from_model() && !first_weights.empty())
      return false;  // A model is known by its content.
    // These follow from the length, and the next two only bound the memory.
    if (is_chosen_once(key.name) && plan.chosen.contains(key.name)) return false;
    if (config.examples_per_update &&
        (key.name == "batch_size" || key.name == "gradient_accumulation_steps"))
      return false;
    if (is_length_key(key.name))
      return !grows && key.name == (is_timed ? "max_minutes" : "max_iters");
    if (std::ranges::count(kScheduleKeys, key.name) == 0) return key.on_resume != OnResume::local;
    return !grows && (is_given(run, key.name) || (earlier.extended_from == 0 && !is_timed));
  };
  const Settings saved = saved_config(config.out_dir).settings();
  // A run that has not ended has no fingerprint here, and checks its data when it resumes.
  if (!earlier.data_fingerprint.empty())
    check_same_data(saved, earlier.data_fingerprint, plan, kCure);
  check_unchanged(saved, config, matters, kCure);
  if (!first_weights.empty() && !plan.model.has_fingerprint(first_weights))
    refuse("the model {} has changed since the run in {} began from it; {}", config.init_from,
           config.out_dir, kCure);
  if (!frozen_weights.empty() && !plan.frozen.has_fingerprint(frozen_weights))
    refuse("the {} {} is not that of the run in {}; {}", config.objective.frozen_key(),
           plan.frozen.name, config.out_dir, kCure);
}

}  // namespace backspool
