#include "runs/training/length.h"

#include <cmath>

#include "framework/core/reporting.h"
#include "runs/training/batches.h"
#include "runs/training/calibration.h"
#include "runs/training/defaults.h"

namespace backspool {
namespace {

void set_remaining(Plan& plan, double updates, const std::string& reason) {
  const int64_t done = plan.resumed ? plan.resumed->step : 0;
  plan.config.set_length(done + static_cast<int64_t>(std::min(updates, 1e18)));
  choose_intervals(plan, *plan.config.max_iters);
  note("{} makes {}", reason, format_count(*plan.config.max_iters, "update"));
}

double updates_in_epoch(const Plan& plan) {
  const Batching batching = plan.config.batching();
  if (plan.config.objective.takes_groups())
    return static_cast<double>(ceil_div(plan.groups(false), batching.sequences()));
  if (!plan.data.conversations)
    return static_cast<double>(plan.data.train.size()) / static_cast<double>(batching.tokens());
  const ConversationData& chats = *plan.data.conversations;
  const size_t rows =
      plan.packs_updates() ? chats.train.examples.size() : chats.train_rows->rows.size();
  return std::ceil(static_cast<double>(rows) / static_cast<double>(batching.sequences()));
}

}  // namespace

bool is_length_key(std::string_view key) {
  return key == "max_iters" || key == "epochs" || key == "max_tokens" || key == "max_minutes";
}

void keep_last_length(TrainConfig& config, const Settings& settings, const TrainConfig* saved) {
  const std::map<std::string, std::optional<double> TrainConfig::*> keys = {
      {"epochs", &TrainConfig::epochs},
      {"max_tokens", &TrainConfig::max_tokens},
      {"max_minutes", &TrainConfig::max_minutes}};
  const auto last = std::find_if(settings.rbegin(), settings.rend(), [&](const Setting& s) {
    return !s.values.empty() && is_length_key(canonical_key(s.key));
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
  if (config.max_iters) return choose_intervals(plan, *config.max_iters);
  if (config.max_minutes) return;
  const double tokens = config.max_tokens.value_or(0);
  const double updates = config.epochs ? *config.epochs * updates_in_epoch(plan)
                                       : tokens / static_cast<double>(plan.tokens_per_update());
  // A limit on tokens is not passed, and an epoch is not cut short.
  const double whole = config.epochs ? std::ceil(updates * (1 - 1e-15)) : std::floor(updates);
  if (whole < 1)
    refuse("max_tokens is {:g}, but one update has {} tokens; raise it", tokens,
           plan.tokens_per_update());
  set_remaining(plan, whole - static_cast<double>(plan.resumed ? plan.resumed->step : 0),
                config.epochs ? fmt::format("epochs: {:g}", *config.epochs)
                              : fmt::format("max_tokens: {:g}", tokens));
}

void time_length(Plan& plan, FolderLock& lock) {
  if (plan.config.max_iters) return;
  const Stopwatch watch;
  const double minutes = plan.config.max_minutes.value_or(0);
  const double budget = std::max(60 * minutes - (plan.resumed ? plan.resumed->seconds : 0), 0.0);
  const RunTimes times = calibrate(plan, budget, lock);
  const int64_t done = plan.resumed ? plan.resumed->step : 0;
  const double left = budget - watch.seconds();
  // Chosen intervals and the length depend on each other, and a few rounds settle both.
  for (int round = 0; round < 4; ++round) choose_intervals(plan, times.updates_in(left, done));
  // The first rank's clock counts.
  const auto fitting = static_cast<double>(times.updates_in(left, done));
  double updates = Group::world().is_first() ? std::max(fitting, plan.resumed ? 0.0 : 1.0) : 0;
  Group::world().sum_on_host({&updates, 1});
  set_remaining(plan, updates, fmt::format("max_minutes: {:g}", minutes));
  if (fitting == 0 && !plan.resumed) {
    note(
        "note: with its evaluations and saves, even that takes {:.2g} minutes; lower eval_iters or "
        "batch_size",
        (watch.seconds() + times.time_of(1, 0)) / 60);
  }
}

}  // namespace backspool
