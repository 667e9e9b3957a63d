#include "runs/training/run.h"

#include <cmath>

#include "framework/checkpoints/checkpoint.h"
#include "framework/checkpoints/weights.h"
#include "framework/core/reporting.h"
#include "optimizers/device_optimizer.h"
#include "optimizers/top_k.h"
#include "runs/loading/public_paths.h"
#include "runs/training/defaults.h"
#include "runs/training/disk.h"
#include "runs/training/learner.h"
#include "runs/training/length.h"
#include "runs/training/objectives.h"
#include "runs/training/samples.h"

namespace backspool {
namespace {

/// Tells the observer when there are updates to lose.
struct TrainingSpan {
  TrainingSpan() { observer().on_train_begin(); }
  TrainingSpan(const TrainingSpan&) = delete;
  TrainingSpan& operator=(const TrainingSpan&) = delete;
  ~TrainingSpan() { observer().on_train_end(); }
};

class Run {
 public:
  Run(const Plan& plan, FolderLock& lock)
      : plan_(plan),
        config_(plan.config),
        state_(plan.resumed.value_or(RunState{.data_fingerprint = plan.data.fingerprint()})),
        earlier_seconds_(state_.seconds),
        compute_(config_.runtime),
        learner_(config_, plan.model.opened(), {compute_.announced()}, objective_of(plan)) {
    if (plan.resumed) load_state();
    world_.barrier();  // By now, offloaded state has taken its room on the disk.
    check_disk(plan);
    lock.acquire();
    RunFolder::check(plan);
    world_.barrier();  // Nothing is written until every rank has got this far.
    if (world_.is_first()) folder_.emplace(plan);
    if (folder_ && plan.resumed) log_changed_rates();
    world_.barrier();
    out_dir_.emplace(expand_home(config_.out_dir));
    if (std::isnan(state_.best_val_loss)) state_.best_rows = config_.evaluated_rows();
    if (state_.best_rows == 0) state_.best_rows = TrainConfig::from(state_.config).evaluated_rows();
    state_.config = config_.settings();
    if (!plan.resumed) state_.hub_model = plan.model.on_hub;
    if (!plan.resumed && world_.is_first()) state_.first_weights = plan.model.fingerprint();
    if (!plan.resumed && world_.is_first()) state_.frozen_weights = plan.frozen.fingerprint();
    if (!plan.model.on_hub.empty()) note("starting from {}", plan.model.on_hub);
    if (config_.lora_rank > 0) state_.base_fingerprint = plan.model.base_fingerprint();
  }

  RunState train() {
    for (const std::string& line : plan_.data.summary) note("{}", line);
    if (const std::string choices = choices_of(plan_); !choices.empty()) note("{}", choices);
    note("training {} parameters on {} tokens, {}{} in each update{}",
         format_count(learner_.model->store().count()), format_count(plan_.data.train.size()),
         plan_.prompts                          ? "at most "
         : plan_.packs_updates() || plan_.pairs ? "about "
                                                : "",
         format_count(plan_.tokens_per_update()),
         plan_.resumed ? fmt::format(", from step {}", state_.step) : "");
    if (config_.checkpoint_interval == 0) {
      const bool saves_best = config_.eval_interval > 0 && plan_.data.validation.size() > 0;
      note("note: checkpoint_interval is 0, so {} saved",
           saves_best ? "last/ is not" : "no model will be");
    }
    if (config_.eval_interval == 0 && !std::isnan(state_.best_val_loss))
      note("note: eval_interval is 0, so best/ stays as it is; name {}/last as the model",
           config_.out_dir);
    if (state_.step < max_iters_ && learner_.schedule.rate_at(state_.step) == 0)
      note("note: the schedule has ended at a rate of 0, so raise lr_decay_iters or min_lr");
    if (!plan_.resumed) learner_.objective->begin();
    try {
      make_updates();
    } catch (const RewardFailed& error) {
      while (!learner_.trainer->is_idle()) collect();
      save_last();
      fail("{}; step {} is saved, so add --resume to continue", error.what(), state_.step);
    } catch (const Stopped&) {
      if (!state_.owes_evaluation) throw;
    }
    if (folder_) folder_->draw(*out_dir_);
    state_.seconds = earlier_seconds_ + watch_.seconds();
    if (state_.step == max_iters_ && !state_.owes_evaluation) {
      if (folder_) warn_of_a_higher_loss();
      return state_;
    }
    if (saved_step_ != state_.step) save_last();
    throw Stopped(fmt::format("interrupted after step {}, which is saved; add --resume to continue",
                              state_.step));
  }

 private:
  void make_updates() {
    Progress progress("training", "updates", max_iters_, state_.step);
    if (!plan_.resumed || state_.owes_evaluation) pause(state_.step > 0 || max_iters_ == 0);
    for (int64_t iter = state_.step; iter < max_iters_ && !should_stop();) {
      learner_.enqueue(iter++);
      const bool pauses = is_due(iter, config_.eval_interval) ||
                          is_due(iter, config_.sample_interval) || keeps(iter) ||
                          is_due(iter, config_.checkpoint_interval.value_or(0));
      while (learner_.trainer->is_busy() || (pauses && !learner_.trainer->is_idle())) collect();
      if (pauses) pause(true);
      progress.update(state_.step);
    }
    while (!learner_.trainer->is_idle()) collect();
  }

  void load_state() const {
    learner_.objective->load(plan_.model.folder);
    // A run that kept every gradient has no error feedback to restore.
    const bool was_sparse =
        TrainConfig::from(plan_.resumed.value_or(state_).config).grad_keep_fraction < 1;
    for (const auto& [name, array] : learner_.optimizer->state()) {
      if (name == TopKOptimizer::kStateName && !was_sparse) continue;
      load_tensors(*learner_.model, SafetensorsReader(plan_.model.folder, Learner::stem_of(name)),
                   *array);
    }
  }

  void log_changed_rates() {
    const Settings before = TrainConfig::from(state_.config).settings(), now = config_.settings();
    for (size_t i = 0; i < now.size(); ++i) {
      const bool is_rate = now[i].key == "learning_rate" || now[i].key.ends_with("_lr");
      if (!is_rate || now[i].values == before[i].values) continue;
      const auto text = [](const Setting& s) {
        return s.values.empty() ? "the default" : s.values[0];
      };
      folder_->log(fmt::format("step {}: {} changes from {} to {}", state_.step, now[i].key,
                               text(before[i]), text(now[i])));
    }
  }

  void warn_of_a_higher_loss() {
    const std::vector<Point>& losses = folder_->history().validation;
    if (losses.empty() || losses.back().y <= losses.front().y) return;
    if (config_.objective.name == "grpo") {
      return folder_->log(
          fmt::format("warning: the held-out reward ended at {:.4f}, below the {:.4f} that it "
                      "started from; lower learning_rate",
                      0 - losses.back().y, 0 - losses.front().y));
    }
    folder_->log(fmt::format(
        "warning: the held-out loss ended at {:.4f}, above the {:.4f} that it started from{}; "
        "lower learning_rate, or train for less long",
        losses.back().y, losses.front().y,
        state_.best_val_loss > losses.front().y ? ", and even best/ is worse than the start" : ""));
  }

  /// A request to any rank stops them all at the same step.
  bool should_stop() const {
    double requests = stop_requested() ? 1 : 0;
    world_.sum_on_host({&requests, 1});
    return requests > 0;
  }

  bool is_due(int64_t step, int64_t interval) const {
    return interval > 0 && (step % interval == 0 || step == max_iters_);
  }

  bool keeps(int64_t step) const {
    return config_.keep_interval > 0 && step % config_.keep_interval == 0;
  }

  void collect() {
    const StepReport report = learner_.trainer->collect();
    state_.step = report.iter + 1;
    state_.step_seconds += report.seconds;
    if (folder_) folder_->add_rollouts(report.rollouts);
    if (folder_ && is_due(state_.step, config_.eval_interval > 0 ? config_.eval_interval : 100)) {
      for (const std::string& remark : report.remarks) folder_->log(remark);
    }
    if (!folder_ || config_.log_interval == 0 || report.iter % config_.log_interval != 0) return;
    const auto tokens = static_cast<double>(report.tokens);
    folder_->log(StepMetrics{
        .iter = report.iter,
        .loss = report.loss,
        .grad_norm = report.grad_norm,
        .learning_rate = learner_.schedule.rate_at(report.iter) * config_.update.other_factor,
        .seconds = report.seconds,
        .tokens_per_s = tokens / report.seconds,
        .mfu = !config_.objective.is_next_token()
                   ? 0
                   : learner_.utilization(report.seconds *
                                          static_cast<double>(learner_.batching.tokens()) / tokens),
        .others = report.metrics});
  }

  /// Evaluates, samples and saves, as far as each is due.
  void pause(bool may_save) {
    if (is_due(state_.step, config_.eval_interval)) {
      state_.owes_evaluation = true;
      const double val_loss = evaluate();
      state_.owes_evaluation = false;
      // best/ goes first: if a crash comes between the two, resuming finds its loss there.
      if (may_save && !std::isnan(val_loss) && !(val_loss >= state_.best_val_loss)) {
        state_.best_val_loss = val_loss;
        save("best", dtype_named(config_.save_dtype));
      }
      if (folder_) folder_->draw(*out_dir_);
    }
    if (state_.step > 0 && is_due(state_.step, config_.sample_interval)) {
      const std::string sample = draw_sample(plan_, *learner_.model, state_.step);
      if (folder_) RunFolder::add_sample(*out_dir_, sample);
    }
    if (state_.step > 0 && keeps(state_.step))
      save(fmt::format("step_{}", state_.step).c_str(), dtype_named(config_.save_dtype));
    if (may_save && is_due(state_.step, config_.checkpoint_interval.value_or(0))) save_last();
  }

  /// Returns the loss to compare with the best, over the same rows even if a resume changed the
  /// keys.
  double evaluate() {
    const int64_t usual = config_.evaluated_rows();
    const auto estimate_on = [&](bool is_held_out, int64_t count) {
      Estimate found;
      if (!is_held_out || plan_.data.validation.size() > 0)
        found = learner_.objective->estimate(is_held_out, count);
      if (std::isfinite(found.loss.value_or(0))) return found;
      throw Diverged(
          fmt::format("training diverged at step {}: the evaluation's loss is not finite{}",
                      state_.step, learner_.trainer->diagnosis(state_.step)));
    };
    const double train_loss = estimate_on(false, usual).loss.value_or(RunState::kNone);
    Estimate held_out = estimate_on(true, usual);
    const double val_loss = held_out.loss.value_or(RunState::kNone);
    for (Metric& metric : held_out.metrics) metric.name.insert(0, "val_");
    if (folder_)
      folder_->log(EvaluationMetrics{state_.step, train_loss, val_loss, held_out.metrics});
    if (std::isnan(val_loss) || state_.best_rows == usual) return val_loss;
    return estimate_on(true, state_.best_rows).loss.value_or(RunState::kNone);
  }

  void save_last() {
    if (folder_) folder_->sync(state_);
    save("last", std::nullopt);
    saved_step_ = state_.step;
  }

  /// As `Learner::save`.
  void save(const char* name, std::optional<DType> dtype) {
    const bool with_optimizer = !dtype;
    state_.seconds = earlier_seconds_ + watch_.seconds();
    out_dir_->save(name, [&](const fs::path& folder) {
      learner_.save(folder, dtype);
      if (!world_.is_first()) return;
      plan_.model.save_text_files(folder);
      if (with_optimizer) learner_.objective->save(folder);
      (with_optimizer ? state_ : for_publishing(state_)).write(folder);
    });
  }

  Stopwatch watch_;
  const Plan& plan_;
  const TrainConfig& config_;
  int64_t max_iters_ = config_.max_iters.value_or(0);
  RunState state_;
  double earlier_seconds_;
  int64_t saved_step_ = plan_.resumed ? state_.step : -1;
  ComputeScope compute_;
  Learner learner_;
  TrainingSpan span_;
  Group world_ = Group::world();
  std::optional<RunFolder> folder_;  ///< On the first rank.
  std::optional<OutDir> out_dir_;
};

}  // namespace

RunState run_training(const Plan& plan, FolderLock& lock) {
  Plan timed = plan;
  time_length(timed, lock);
  return Run(timed, lock).train();
}

}  // namespace backspool
