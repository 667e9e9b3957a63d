#include "runs/sweeps/earlier_run.h"

#include <algorithm>
#include <array>

#include "offload/fpga/cards.h"
#include "runs/settings/data_keys.h"
#include "runs/sweeps/outcome.h"
#include "runs/training/run_folder.h"

namespace backspool {
namespace {

/// Their defaults follow from the length, and an extended run keeps the values that it began with.
constexpr std::array<std::string_view, 2> kScheduleKeys = {"warmup_iters", "lr_decay_iters"};

bool has_begun(const TrainConfig& config) {
  return !config.overwrite && fs::exists(fs::path(config.out_dir) / "config.yaml");
}

}  // namespace

TrainConfig saved_config(const fs::path& run_dir) {
  return TrainConfig::from(with_data_rule(read_config_file(run_dir / "config.yaml").settings));
}

bool is_extended(const SweepRun& run) {
  const TrainConfig& config = run.plan.config;
  return has_begun(config) && config.max_iters > saved_config(config.out_dir).max_iters;
}

void check_earlier_run(const SweepRun& run) {
  constexpr std::string_view kCure = "restore it, choose another out_dir, or add --overwrite";
  Plan plan = run.plan;
  TrainConfig& config = plan.config;
  config.resume = "auto";
  config.runtime.find();
  if (config.offload == "fpga") const offload::Xclbin found(config.offload_settings().xclbin);
  RunFolder::check(plan);
  if (!has_begun(config)) return;

  const Outcome earlier = Outcome::read(config.out_dir);
  const bool grows = is_extended(run);
  const auto matters = [&](const Option& key) {
    if (key.name == "max_iters") return !grows;
    if (std::ranges::count(kScheduleKeys, key.name) == 0) return key.on_resume != OnResume::local;
    const bool is_given = std::ranges::any_of(
        run.settings, [&](const Setting& s) { return canonical_key(s.key) == key.name; });
    return !grows && (is_given || earlier.extended_from == 0);
  };
  check_unchanged(saved_config(config.out_dir).settings(), config, matters, kCure);
  if (earlier.data_fingerprint.empty() || plan.data.has_fingerprint(earlier.data_fingerprint))
    return;
  refuse("the dataset {} has changed since the run in {}; {}", config.dataset[0], config.out_dir,
         kCure);
}

}  // namespace backspool
