#include "runs/training/length.h"

#include <cmath>

#include "framework/core/reporting.h"
#include "runs/training/batches.h"
#include "runs/training/learner.h"

namespace backspool {
namespace {

void set_remaining(Plan& plan, double updates, const std::string& reason) {
  const int64_t done = plan.resumed ? plan.resumed->step : 0;
  plan.config.set_length(done + static_cast<int64_t>(std::min(updates, 1e18)));
  note("{} makes {} updates", reason, *plan.config.max_iters);
}

double updates_in_epoch(const Plan& plan) {
  const Batching batching = plan.config.batching();
  if (!plan.data.conversations)
    return static_cast<double>(plan.data.train.size()) / static_cast<double>(batching.tokens());
  const size_t rows = plan.data.conversations->train_rows->rows.size();
  return std::ceil(static_cast<double>(rows) / static_cast<double>(batching.sequences()));
}

/// Of an update and its share of the evaluations, and of one evaluation.
std::pair<double, double> time_a_sample(const Plan& plan, double budget) {
  const TrainConfig& config = plan.config;
  const ComputeScope compute(config.runtime);
  Learner learner(config, plan.model.opened(), {compute.device()}, training_batches(plan));
  // On a GPU the first pass tunes and the second captures.
  const int warm_ups = compute.device().info().is_gpu ? 2 : 1;
  const auto timed = [&](double seconds, const std::function<double(int64_t)>& each_of) {
    double rough = 0;
    for (int i = 0; i < warm_ups; ++i) rough = each_of(1);
    return each_of(
        Group::world().from_first(static_cast<uint32_t>(std::clamp(seconds / rough, 1.0, 1e4))));
  };
  int64_t iter = 0;
  const double update = timed(std::min(budget / 40, 5.0), [&](int64_t count) {
    return learner.seconds_per_update({std::exchange(iter, iter + count), iter});
  });
  if (config.eval_interval == 0) return {update, 0};
  const auto rows = training_batches(plan, "evaluation");
  const auto batches_of = [&](const BatchSource& split, int64_t most) {
    return std::min(static_cast<double>(most),
                    std::ceil(static_cast<double>(split.distinct_rows()) /
                              static_cast<double>(config.batch_size)));
  };
  const double batch = timed(std::min(budget / 200, 1.0), [&](int64_t count) {
    const Stopwatch watch;
    learner.trainer->estimate_loss(*rows, count);
    return watch.seconds() / batches_of(*rows, count);
  });
  const double evaluation = batch * (batches_of(*rows, config.eval_iters) +
                                     (plan.data.validation.size() > 0
                                          ? batches_of(*validation_batches(plan), config.eval_iters)
                                          : 0));
  return {update + evaluation / static_cast<double>(config.eval_interval), evaluation};
}

}  // namespace

void keep_last_length(TrainConfig& config, const Settings& settings, const TrainConfig* saved) {
  const std::map<std::string, std::optional<double> TrainConfig::*> keys = {
      {"epochs", &TrainConfig::epochs},
      {"max_tokens", &TrainConfig::max_tokens},
      {"max_minutes", &TrainConfig::max_minutes}};
  const auto last = std::find_if(settings.rbegin(), settings.rend(), [&](const Setting& s) {
    const std::string key = canonical_key(s.key);
    return !s.values.empty() && (key == "max_iters" || keys.contains(key));
  });
  if (last == settings.rend() || canonical_key(last->key) == "max_iters") return;
  const auto chosen = keys.at(canonical_key(last->key));
  for (const auto& [name, field] : keys) {
    if (field != chosen) config.*field = std::nullopt;
  }
  config.max_iters =
      saved != nullptr && saved->*chosen == config.*chosen ? saved->max_iters : std::nullopt;
}

void count_length(Plan& plan) {
  const TrainConfig& config = plan.config;
  if (config.max_iters || config.max_minutes) return;
  const double tokens = config.max_tokens.value_or(0);
  const double updates = config.epochs ? *config.epochs * updates_in_epoch(plan)
                                       : tokens / static_cast<double>(config.batching().tokens());
  // A limit on tokens is not passed, and an epoch is not cut short.
  const double whole = config.epochs ? std::ceil(updates * (1 - 1e-15)) : std::floor(updates);
  if (whole < 1)
    refuse("max_tokens is {:g}, but one update has {} tokens; raise it", tokens,
           config.batching().tokens());
  set_remaining(plan, whole - static_cast<double>(plan.resumed ? plan.resumed->step : 0),
                config.epochs ? fmt::format("epochs: {:g}", *config.epochs)
                              : fmt::format("max_tokens: {:g}", tokens));
}

void time_length(Plan& plan) {
  if (plan.config.max_iters) return;
  const Stopwatch watch;
  const double minutes = plan.config.max_minutes.value_or(0);
  const double budget = std::max(60 * minutes - (plan.resumed ? plan.resumed->seconds : 0), 0.0);
  const auto [update, evaluation] = time_a_sample(plan, budget);
  // A run also evaluates at its start. The first rank's clock counts.
  const double fitting = std::floor((budget - watch.seconds() - evaluation) / update);
  double updates = Group::world().is_first() ? std::max(fitting, plan.resumed ? 0.0 : 1.0) : 0;
  Group::world().sum_on_host({&updates, 1});
  set_remaining(plan, updates, fmt::format("max_minutes: {:g}", minutes));
}

}  // namespace backspool
