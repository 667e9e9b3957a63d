#include "runs/sweeps/grid.h"

#include <algorithm>
#include <set>

#include "framework/core/reporting.h"
#include "runs/sweeps/earlier_run.h"
#include "runs/sweeps/folder_names.h"
#include "runs/training/defaults.h"
#include "runs/training/length.h"
#include "runs/training/samples.h"

namespace backspool {
namespace {

constexpr size_t kMostRuns = 1000;

/// Refuses a list for a key that takes one value. It cannot join the sweep: 0,001 may be a number.
void check_unswept(const Setting& setting) {
  TrainConfig config;
  const Options options = config.options();
  const Option* option = options.find(setting.key);
  if (option == nullptr || option->takes_any_text() || setting.values.size() != 1) return;
  if (split_list(setting.values[0]).size() < 2) return;
  refuse("{} is {}; give it one value with no comma, or add it to the file's `sweep:` map",
         setting.key, excerpt(setting.values[0]));
}

/// Moves the overrides of swept keys into `swept`, and returns the others.
Settings take_lists(const Settings& overrides, Settings& swept) {
  Settings others;
  for (const Setting& setting : overrides) {
    const auto list = std::ranges::find(swept, setting.key, &Setting::key);
    if (list == swept.end()) {
      check_unswept(setting);
      for (const Setting& axis : swept) {
        if (is_length_key(axis.key) && is_length_key(setting.key))
          refuse("{} cannot be set, as the sweep is over {}; give that a list", setting.key,
                 axis.key);
      }
      others.push_back(setting);
    } else {
      *list = {setting.key,
               setting.values.size() == 1 ? split_list(setting.values[0]) : setting.values};
    }
  }
  return others;
}

size_t count_runs(const Settings& swept) {
  size_t count = 1;
  for (const auto& [key, values, place] : swept) {
    if (values.empty()) refuse("{}the sweep over {} has no values", place, key);
    if (key == "out_dir" || key == "resume" || key == "overwrite")
      refuse("{}{} cannot be swept", place, key);
    if ((count *= values.size()) > kMostRuns)
      refuse("{}the sweep passes the limit of {} runs", place, kMostRuns);
  }
  return count;
}

/// All runs of a sweep are made alike, whichever release began it.
void keep_first_release_defaults(const fs::path& folder, Settings& shared, DataLoader& loader) {
  for (const Settings& saved : configs_from_first_release(folder)) {
    loader.keep_old_splits();
    const Settings unchosen = unchosen_keys_of(saved);
    shared.insert(shared.begin(), unchosen.begin(), unchosen.end());
    if (!unchosen.empty()) return;
  }
}

}  // namespace

Sweep::Sweep(const fs::path& file, const Settings& overrides, DataLoader& loader)
    : name(file.stem()) {
  ConfigFile contents = read_config_file(file);
  Settings& swept = contents.sections["sweep"];
  if (swept.empty())
    refuse("{} has no `sweep:` map; add one, or run it with `backspool train`", file.string());
  Settings shared = layered(file, contents.settings, take_lists(overrides, swept));
  const TrainConfig base = TrainConfig::from(shared);
  const ThreadScope threads(base.runtime);
  out_dir = expand_home(base.out_dir);
  if (!base.overwrite) keep_first_release_defaults(out_dir, shared, loader);
  for (const Setting& list : swept) axes.push_back(list.key);
  const auto sample = options_from<SampleOptions>(contents.sections["sample"]);

  const size_t count = count_runs(swept);
  FolderNames names(out_dir);
  for (size_t index = 0; index < count; ++index) {
    SweepRun& run = runs.emplace_back(SweepRun{.settings = shared});
    Settings own_values;
    size_t stride = count;
    for (const auto& [key, values, place] : swept) {
      stride /= values.size();
      const std::string& value = run.values.emplace_back(values[index / stride % values.size()]);
      run.settings.push_back(own_values.emplace_back(Setting{key, {value}, place}));
    }
    // A sweep over families gives each of them only its own keys.
    if (const auto model = std::ranges::find(own_values, "model", &Setting::key);
        model != own_values.end()) {
      std::erase_if(run.settings, [&](const Setting& setting) {
        return is_key_of_other_families(setting.key, model->values[0]);
      });
    }
    run.settings.push_back({"resume", {"false"}});
    run.plan = plan_run(run.settings, loader);
    run.name = names.take(own_values, run.plan.config);
    run.plan.config.out_dir = out_dir / run.name;
    run.settings.push_back({"out_dir", {run.plan.config.out_dir}});
    SampleOptions own = sample;
    own.seed = sample.seed.value_or(run.plan.config.seed);
    run.sampling = request_in_run(own, run.plan);
  }
  for (const Setting& list : swept) {
    const auto uses = [&](const SweepRun& run) {
      return run.plan.config.objective.uses(canonical_key(list.key));
    };
    if (list.values.size() == 1 || std::ranges::any_of(runs, uses)) continue;
    refuse("{}no run uses {}, so all its values would give one result; remove it from the sweep",
           list.place, list.key);
  }
}

bool Sweep::mixes_tokenizers() const {
  std::set<uint64_t> fingerprints;
  for (const SweepRun& run : runs) {
    if (!run.plan.model.tokenizer || !run.plan.config.objective.is_next_token()) return false;
    fingerprints.insert(run.plan.model.tokenizer->fingerprint());
  }
  return fingerprints.size() > 1;
}

}  // namespace backspool
