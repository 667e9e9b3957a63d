#include "runs/training/disk.h"

#include "framework/checkpoints/checkpoint.h"
#include "framework/core/reporting.h"
#include "optimizers/device_optimizer.h"
#include "runs/training/learner.h"
#include "runs/training/run_folder.h"

namespace backspool {

void check_disk(const Plan& plan) {
  const TrainConfig& config = plan.config;
  const fs::path folder = expand_home(config.out_dir);
  const std::unique_ptr<LanguageModel> trained = make_trained_model(config, plan.model);
  const int64_t weights = trained->store().count();
  int64_t small_files = 32 << 10;
  if (plan.model.tokenizer) {
    for (const auto& [name, text] : plan.model.tokenizer->files()) small_files += std::ssize(text);
  }
  for (const auto& [name, text] : plan.model.other_files) small_files += std::ssize(text);
  if (!trained->text_module().empty())
    small_files += OtherParts(*trained, *plan.model.opened().weights, false).bytes();
  int64_t resumable = config.grad_keep_fraction < 1 ? 4 * weights : 0;
  for (const Parameter& p : trained->store().parameters()) {
    const bool uses_muon = config.update.treatment_of(p.role).uses_muon;
    const int64_t arrays = 1 + (uses_muon ? 1 : std::ssize(state_names(config.update.rule)));
    const DType dtype = p.role == Role::vector ? DType::float32 : config.state_type();
    resumable += arrays * bytes_of(dtype, p.shape.count());
  }
  const int64_t last = config.checkpoint_interval > 0 ? resumable + small_files : 0;
  const int64_t model = size_of(dtype_named(config.save_dtype)) * weights + small_files;
  const int64_t done = plan.resumed ? plan.resumed->step : 0;
  const int64_t to_go = config.max_iters.value_or(0) - done;
  const int64_t kept = config.keep_interval > 0 ? std::clamp<int64_t>(to_go / config.keep_interval,
                                                                      0, INT64_MAX / 4 / model)
                                                : 0;
  const int64_t best = config.eval_interval > 0 ? model : 0;
  // A checkpoint is written beside the one that it replaces.
  int64_t needed = last + best + kept * model + std::max(last, best) -
                   reclaimable_bytes(folder / "last") - reclaimable_bytes(folder / "best");
  for (const auto& [step, path] : RunFolder::kept_models(folder)) {
    const bool is_saved_again = kept > 0 && step > done && step % config.keep_interval == 0;
    if (is_saved_again || !is_present(path)) needed -= reclaimable_bytes(path);
  }
  if (needed <= free_disk_bytes(folder)) return;
  refuse("checkpoints need {} of disk in {}, and {} is free; make room, or choose another out_dir",
         format_bytes(needed), config.out_dir, format_bytes(free_disk_bytes(folder)));
}

}  // namespace backspool
