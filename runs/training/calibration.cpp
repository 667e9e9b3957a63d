#include "runs/training/calibration.h"

#include <cmath>
#include <utility>

#include "framework/checkpoints/checkpoint.h"
#include "framework/core/reporting.h"
#include "runs/training/batches.h"
#include "runs/training/objectives.h"
#include "runs/training/samples.h"

namespace backspool {
namespace {

/// How often work that takes `each` fits in `seconds`, by the first rank's clock.
int64_t repeats_in(double seconds, double each) {
  return Group::world().from_first(static_cast<uint32_t>(std::min(seconds / each, 1e4)));
}

/// The mean over about `seconds`. The first time is left out, unless it alone takes that long.
double mean_time(double seconds, const std::function<void()>& work) {
  const auto mean_of = [&](int64_t count) {
    const Stopwatch watch;
    for (int64_t i = 0; i < count; ++i) work();
    return watch.seconds() / static_cast<double>(count);
  };
  const double first = mean_of(1);
  const int64_t count = repeats_in(seconds, first);
  return count > 0 ? mean_of(count) : first;
}

/// `each_of` does some work so many times, and gives the mean. This takes about `seconds`.
double warm_time(const TrainConfig& config, double seconds,
                 const std::function<double(int64_t)>& each_of) {
  // On a GPU the first pass tunes and the second captures.
  double rough = each_of(1);
  if (config.runtime.find().info().is_gpu) rough = each_of(1);
  return each_of(std::max<int64_t>(repeats_in(seconds, rough), 1));
}

double time_evaluation_of_rows(const Plan& plan, NextToken& objective, double glance) {
  const TrainConfig& config = plan.config;
  const auto rows = training_sample(plan, config.evaluated_rows());
  const int64_t most_batches = ceil_div(config.evaluated_rows(), config.batch_size);
  const auto batches_of = [&](const BatchSource& split, int64_t most) {
    return std::min(static_cast<double>(most),
                    std::ceil(static_cast<double>(split.distinct_rows()) /
                              static_cast<double>(config.batch_size)));
  };
  const double batch = warm_time(config, glance, [&](int64_t count) {
    const Stopwatch watch;
    objective.estimate_loss(*rows, count * config.batch_size);
    return watch.seconds() / batches_of(*rows, count);
  });
  double evaluation = batch * batches_of(*rows, most_batches);
  if (plan.data.validation.size() > 0)
    evaluation +=
        batch * batches_of(*validation_sample(plan, config.evaluated_rows()), most_batches);
  return evaluation;
}

/// To score one of a split's pairs or prompts, among an update's worth.
double time_of_group(const Plan& plan, Objective& objective, bool is_held_out, double glance) {
  const int64_t some = std::min(plan.groups(is_held_out), plan.config.batching().sequences());
  if (some == 0) return 0;
  return mean_time(glance, [&] { objective.estimate(is_held_out, some); }) /
         static_cast<double>(some);
}

double time_evaluation_of_groups(const Plan& plan, Objective& objective, double glance) {
  double total = 0;
  for (const bool is_held_out : {false, true}) {
    const int64_t count = std::min(plan.groups(is_held_out), plan.config.evaluated_rows());
    total += static_cast<double>(count) * time_of_group(plan, objective, is_held_out, glance);
  }
  return total;
}

/// A folder on the disk that the run will save to.
struct ScratchFolder {
  explicit ScratchFolder(const fs::path& out_dir)
      : path(out_dir / (std::string("calibration") + kBeingWritten)) {
    clear();
    if (Group::world().is_first()) make_folder(path);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() { clear(); }

  void clear() const {
    std::error_code ignored;
    if (Group::world().is_first()) fs::remove_all(path, ignored);
  }

  fs::path path;
};

/// With as many points as the plot has halfway through so many updates.
History history_halfway(const TrainConfig& config, double updates) {
  const auto points = [&](int64_t interval) {
    const double count = interval > 0 ? updates / 2 / static_cast<double>(interval) : 0;
    std::vector<Point> all(static_cast<size_t>(std::min(count, 1e6)));
    for (size_t i = 0; i < all.size(); ++i) all[i].x = all[i].y = static_cast<double>(i);
    return all;
  };
  return {points(config.log_interval), points(config.eval_interval), points(config.eval_interval)};
}

}  // namespace

double RunTimes::time_of(int64_t updates, int64_t done) const {
  double total = start + update * static_cast<double>(updates);
  for (const auto& [interval, each] : pauses) {
    const int64_t count = (done + updates - 1) / *interval + 1 - done / *interval;
    total += each * static_cast<double>(count);
  }
  return total;
}

int64_t RunTimes::updates_in(double seconds, int64_t done) const {
  int64_t most = 0;
  for (int64_t step = int64_t{1} << 59; step > 0; step /= 2) {
    if (time_of(most + step, done) <= seconds) most += step;
  }
  return most;
}

RunTimes calibrate(const Plan& plan, double budget, FolderLock& lock) {
  const TrainConfig& config = plan.config;
  const Group world = Group::world();
  const ComputeScope compute(config.runtime);
  const Stopwatch starting;
  Learner learner(config, plan.model.opened(), {compute.device()}, objective_of(plan));
  RunTimes times{.start = starting.seconds()};
  int64_t iter = 0;
  times.update = warm_time(config, std::min(budget / 40, 5.0), [&](int64_t count) {
    return learner.seconds_per_update({std::exchange(iter, iter + count), iter});
  });

  lock.acquire();
  const ScratchFolder scratch(expand_home(config.out_dir));
  const double glance = std::min(budget / 200, 1.0);
  if (plan.pairs && !plan.resumed) {  // The reference scores them all.
    times.start += static_cast<double>(plan.groups(false) + plan.groups(true)) *
                   time_of_group(plan, *learner.objective, false, glance);
  }
  const auto time_a_save = [&](std::optional<DType> dtype) {
    return mean_time(glance, [&] {
      replace_checkpoint(scratch.path / "model", world, [&](const fs::path& folder) {
        learner.save(folder, dtype);
        if (!world.is_first()) return;
        plan.model.save_text_files(folder);
        RunState{.config = config.settings()}.write(folder);
      });
      if (world.is_first()) remove_checkpoint(scratch.path / "model");
    });
  };
  const bool has_validation = plan.data.validation.size() > 0;
  const bool saves_models =
      config.keep_interval > 0 || (config.eval_interval > 0 && has_validation);
  const double model_save = saves_models ? time_a_save(dtype_named(config.save_dtype)) : 0;
  if (config.keep_interval > 0) times.pauses.push_back({&config.keep_interval, model_save});
  if (config.checkpoint_interval && *config.checkpoint_interval > 0)
    times.pauses.push_back({&*config.checkpoint_interval, time_a_save(std::nullopt)});
  if (config.sample_interval > 0) {
    times.pauses.push_back({&config.sample_interval,
                            mean_time(glance, [&] { draw_sample(plan, *learner.model, iter); })});
  }
  if (config.eval_interval == 0) return times;

  const double evaluation =
      config.objective.takes_groups()
          ? time_evaluation_of_groups(plan, *learner.objective, glance)
          : time_evaluation_of_rows(plan, dynamic_cast<NextToken&>(*learner.objective), glance);
  if (!plan.resumed) times.start += evaluation;
  // Any evaluation may find a new best, and each redraws the plot.
  times.pauses.push_back({&config.eval_interval, evaluation + (has_validation ? model_save : 0)});
  const History history = history_halfway(config, static_cast<double>(times.updates_in(budget, 0)));
  times.pauses.back().seconds += mean_time(glance, [&] {
    if (world.is_first()) history.draw(scratch.path / "loss.svg");
  });
  return times;
}

}  // namespace backspool
