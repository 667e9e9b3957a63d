#include "runs/sweeps/results.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "models/decoder.h"
#include "runs/sweeps/earlier_run.h"

namespace backspool {

RunResult::RunResult(const SweepRun& of, const ScoredText& validation)
    : run(&of),
      outcome(Outcome::read(of.plan.config.out_dir)),
      history(History::read(of.plan.config.out_dir)),
      held_out(validation) {
  const auto model = make_decoder(of.plan.model.spec);
  const Batching batching = of.plan.config.batching();
  parameters = model->store().count();
  active_parameters = model->active_parameters();
  tokens_per_update = of.plan.tokens_per_update();
  flops_per_token = model->training_flops_per_token(batching.length);
  if (is_finished()) steps = saved_config(of.plan.config.out_dir).max_iters.value_or(0);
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
  return {.values = run->values,
          .out_dir = run->plan.config.out_dir,
          .parameters = parameters,
          .val_loss = val_loss,
          .best_val_loss = best.y,
          .tokens_per_s = outcome.tokens_per_s,
          .seconds = outcome.seconds,
          .status = outcome.status,
          .steps = steps,
          .tokens = steps * tokens_per_update,
          .bits_per_byte = val_loss * bits,
          .best_bits_per_byte = best.y * bits,
          .active_parameters = active_parameters};
}

bool RunResult::compares_with(const RunResult& other) const {
  if (held_out.digest == other.held_out.digest) return true;
  const Plan &own = run->plan, &theirs = other.run->plan;
  if (!own.model.tokenizer || !theirs.model.tokenizer) return false;
  const TrainConfig &a = own.config, &b = theirs.config;
  const bool has_same_source =
      a.val_dataset == b.val_dataset &&
      (!a.val_dataset.empty() || (a.dataset == b.dataset && a.val_fraction == b.val_fraction));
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
  return table;
}

}  // namespace backspool
