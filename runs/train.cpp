#include "runs/train.h"

#include "framework/checkpoints/checkpoint.h"
#include "framework/core/reporting.h"
#include "runs/settings/config_file.h"
#include "runs/training/disk.h"
#include "runs/training/memory.h"
#include "runs/training/run.h"

namespace backspool {

Settings read_config(const fs::path& file, const Settings& overrides) {
  const ConfigFile contents = read_config_file(expand_home(file.string()));
  if (contents.sections.contains("sweep"))
    refuse("{} is a sweep; run it with `backspool sweep`", file.string());
  const auto is_out_dir = [](const Setting& s) { return canonical_key(s.key) == "out_dir"; };
  const auto named = std::ranges::find_if(contents.settings, is_out_dir);
  if (named != contents.settings.end() && named->values.size() == 1 &&
      std::ranges::none_of(overrides, is_out_dir)) {
    // A copy of a run still names the original.
    const fs::path own = fs::absolute(expand_home(file.string())).parent_path() / "last";
    const fs::path other = expand_home(named->values[0]) / "last";
    if (is_checkpoint(own) && is_checkpoint(other) && !fs::equivalent(own, other)) {
      refuse("{} lies in one run and names another, {}; say which you mean with --out_dir",
             file.string(), named->values[0]);
    }
  }
  return layered(file, contents.settings, overrides);
}

FinishedRun train(const Settings& settings, const Control& control) {
  const ControlScope scope(control);
  const Settings all = layered("run", {}, settings);
  const TrainConfig config = TrainConfig::from(all);
  const ThreadScope threads(config.runtime);

  FolderLock lock(expand_home(config.out_dir));
  DataLoader loader;
  const Plan plan = plan_run(all, loader);
  RunFolder::check(plan);
  try {
    check_memory(plan.config, plan.model.spec, plan.config.runtime.find().info());
  } catch (const OutOfMemory& error) {
    refuse("{}", error.what());
  }
  check_disk(plan);
  const RunState state = run_training(plan, lock);
  return {config.out_dir, state.step, state.best_val_loss, state.seconds};
}

}  // namespace backspool
