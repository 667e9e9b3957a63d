#include "runs/sweeps/results.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "models/decoder.h"
#include "runs/sweeps/earlier_run.h"

namespace backspool {
namespace {

std::map<std::string, std::string> formula_of(TrainConfig config) {
  const Options options = config.options();
  std::map<std::string, std::string> formula = {{"objective", config.objective.description()}};
  for (const char* key : {"dpo_beta", "sft_weight", "teacher", "teacher_weights",
                          "distill_temperature", "reward", "answer_field", "reward_command"}) {
    if (config.objective.uses(key)) formula[key] = fmt::format("{}", options.at(key).values());
  }
  // GRPO's held-out replies are greedy, but a student's are drawn.
  if (config.objective.name == "distill" && config.objective.draws_replies)
    formula["temperature"] = fmt::to_string(config.objective.temperature);
  return formula;
}

double height_at_step(const std::vector<Point>& curve, double step) {
  const auto point = std::ranges::find(curve, step, &Point::x);
  return point != curve.end() ? point->y : RunState::kNone;
}

}  // namespace

RunResult::RunResult(const SweepRun& of, const ScoredText& validation)
    : run(&of),
      outcome(Outcome::read(of.plan.config.out_dir)),
      history(History::read(of.plan.config.out_dir)),
      held_out(validation),
      formula(formula_of(of.plan.config)) {
  const auto model = make_decoder(of.plan.model.spec);
  const Batching batching = of.plan.config.batching();
  parameters = model->store().count();
  active_parameters = model->active_parameters();
  flops_per_token = model->training_flops_per_token(batching.length);
  if (is_finished()) steps = saved_config(of.plan.config.out_dir).max_iters.value_or(0);
  tokens = of.plan.prompts ? outcome.drawn_tokens : steps * of.plan.tokens_per_update();
  // The model of step 0 is not saved, unless the run ends there.
  const bool skips_start = !history.validation.empty() && !(is_finished() && steps == 0);
  const auto saved =
      std::span(history.validation).subspan(skips_start && history.validation[0].x == 0 ? 1 : 0);
  if (!saved.empty()) best = std::ranges::min(saved, {}, &Point::y);
  if (is_finished() && !history.validation.empty()) val_loss = history.validation.back().y;
  if (is_finished() && !history.train.empty()) train_loss = history.train.back().y;
}

SweepRow RunResult::row(bool with_bits) const {
  const double bits = with_bits ? held_out.bits_per_byte(1) : RunState::kNone;
  const bool has_reward = run->plan.config.objective.name == "grpo";
  return {.values = run->values,
          .out_dir = run->plan.config.out_dir,
          .parameters = parameters,
          .val_loss = val_loss,
          .best_val_loss = best.y,
          .tokens_per_s = outcome.tokens_per_s,
          .seconds = outcome.seconds,
          .status = outcome.status,
          .steps = steps,
          .tokens = tokens,
          .bits_per_byte = val_loss * bits,
          .best_bits_per_byte = best.y * bits,
          .active_parameters = active_parameters,
          .val_reward = has_reward ? 0 - val_loss : RunState::kNone,
          .best_val_reward = has_reward ? 0 - best.y : RunState::kNone,
          .val_reward_accuracy = is_finished() && !history.accuracies.empty()
                                     ? history.accuracies.back().y
                                     : RunState::kNone,
          .best_val_reward_accuracy = height_at_step(history.accuracies, best.x)};
}

RunResult RunResult::by_accuracy() const {
  RunResult other = *this;
  other.formula.clear();
  other.history.train.clear();
  other.history.validation = history.accuracies;
  for (Point& point : other.history.validation) point.y = 0 - point.y;
  const SweepRow figures = row(false);
  other.train_loss = RunState::kNone;
  other.val_loss = 0 - figures.val_reward_accuracy;
  other.best.y = 0 - figures.best_val_reward_accuracy;
  return other;
}

bool RunResult::shares_text_with(const RunResult& other) const {
  if (held_out.digest == other.held_out.digest) return true;
  const Plan &own = run->plan, &theirs = other.run->plan;
  if (!own.model.tokenizer || !theirs.model.tokenizer) return false;
  const TrainConfig &a = own.config, &b = theirs.config;
  const bool has_same_source =
      a.val_dataset == b.val_dataset &&
      (!a.val_dataset.empty() || (a.dataset == b.dataset && a.val_fraction == b.val_fraction));
  // Pairs and prompts are scored one by one, whatever a template makes of them.
  if (a.objective.takes_groups()) return has_same_source && own.groups(true) == theirs.groups(true);
  return has_same_source &&
         own.model.tokenizer->fingerprint() != theirs.model.tokenizer->fingerprint();
}

Table results_table(const SweepResults& results) {
  const auto number = [](double value, int digits) {
    return std::isnan(value) ? "" : fmt::format("{:.{}f}", value, digits);
  };
  Table table = {results.axes};
  table[0].insert(table[0].end(),
                  {"parameters", "val_loss", "best_val_loss", "tokens_per_s", "seconds", "status"});
  std::set<std::pair<int64_t, int64_t>> lengths;
  bool has_bits = false, has_experts = false;
  for (const SweepRow& r : results.rows) {
    if (r.status == Outcome::kFinished) lengths.emplace(r.steps, r.tokens);
    has_experts = has_experts || r.active_parameters < r.parameters;
    has_bits = has_bits || !std::isnan(r.best_bits_per_byte);
  }
  if (has_experts) table[0].emplace_back("active_parameters");
  if (lengths.size() > 1) table[0].insert(table[0].end(), {"steps", "tokens"});
  if (has_bits) table[0].insert(table[0].end(), {"bits_per_byte", "best_bits_per_byte"});
  for (const SweepRow& r : results.rows) {
    auto& row = table.emplace_back(r.values);
    row.insert(row.end(),
               {std::to_string(r.parameters), number(r.val_loss, 6), number(r.best_val_loss, 6),
                number(r.tokens_per_s, 0), number(r.seconds, 2), r.status});
    if (has_experts) row.push_back(std::to_string(r.active_parameters));
    for (const int64_t count : {r.steps, r.tokens}) {
      if (lengths.size() > 1)
        row.push_back(r.status == Outcome::kFinished ? std::to_string(count) : "");
    }
    if (has_bits)
      row.insert(row.end(), {number(r.bits_per_byte, 6), number(r.best_bits_per_byte, 6)});
  }
  for (const auto& [name, figure] :
       {std::pair("val_reward", &SweepRow::val_reward),
        std::pair("best_val_reward", &SweepRow::best_val_reward),
        std::pair("val_reward_accuracy", &SweepRow::val_reward_accuracy),
        std::pair("best_val_reward_accuracy", &SweepRow::best_val_reward_accuracy)}) {
    if (std::ranges::all_of(
            results.rows, [](double x) { return std::isnan(x); }, figure))
      continue;
    table[0].emplace_back(name);
    for (size_t i = 0; i < results.rows.size(); ++i)
      table[i + 1].push_back(number(results.rows[i].*figure, 6));
  }
  return table;
}

}  // namespace backspool
