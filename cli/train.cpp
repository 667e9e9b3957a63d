#include "cli/commands.h"
#include "cli/common/config_file.h"
#include "cli/training/memory.h"
#include "cli/training/run.h"
#include "framework/core/console.h"

namespace backspool::cli {

void train_command(const Invocation& invocation) {
  const TrainArguments request = invocation.read_train_keys(1, 1);
  const fs::path file = expand_home(request.operands[0]);
  const ConfigFile contents = read_config_file(file);
  if (contents.sections.contains("sweep"))
    refuse("{} is a sweep; run it with `backspool sweep`", file.string());
  const Settings settings = layered(file, contents.settings, request.overrides);
  const TrainConfig config = TrainConfig::from(settings);
  config.runtime.start_threads();

  FolderLock lock(expand_home(config.out_dir));
  DataLoader loader;
  const Plan plan = plan_run(settings, loader);
  RunFolder::check(plan);
  try {
    check_memory(plan.config, plan.model.spec, plan.config.runtime.find().info());
  } catch (const OutOfMemory& error) {
    refuse("{}", error.what());
  }
  check_disk(plan);
  const RunState state = run_training(plan, lock, request.json ? Echo::json : Echo::lines);
  note("finished {} updates in {:.1f} s; the run is in {}", state.step, state.seconds,
       config.out_dir);
}

}  // namespace backspool::cli
