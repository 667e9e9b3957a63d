#include "runs/sweeps/results.h"

#include <algorithm>
#include <cmath>

#include "models/decoder.h"

namespace backspool {

RunResult::RunResult(const SweepRun& of)
    : run(&of),
      outcome(Outcome::read(of.plan.config.out_dir)),
      history(History::read(of.plan.config.out_dir)) {
  const auto model = make_decoder(of.plan.model.spec);
  const Batching batching = of.plan.config.batching();
  parameters = model->store().count();
  flops_per_update =
      model->training_flops_per_token(batching.length) * static_cast<double>(batching.tokens());
  if (!history.validation.empty()) best = std::ranges::min(history.validation, {}, &Point::y);
  if (is_finished() && !history.validation.empty()) val_loss = history.validation.back().y;
  if (is_finished() && !history.train.empty()) train_loss = history.train.back().y;
}

SweepRow RunResult::row() const {
  return {run->values, run->plan.config.out_dir, parameters,      val_loss,
          best.y,      outcome.tokens_per_s,     outcome.seconds, outcome.status};
}

Table results_table(const SweepResults& results) {
  const auto number = [](double value, int digits) {
    return std::isnan(value) ? "" : fmt::format("{:.{}f}", value, digits);
  };
  Table table = {results.axes};
  table[0].insert(table[0].end(),
                  {"parameters", "val_loss", "best_val_loss", "tokens_per_s", "seconds", "status"});
  for (const SweepRow& r : results.rows) {
    auto& row = table.emplace_back(r.values);
    row.insert(row.end(),
               {std::to_string(r.parameters), number(r.val_loss, 6), number(r.best_val_loss, 6),
                number(r.tokens_per_s, 0), number(r.seconds, 2), r.status});
  }
  return table;
}

}  // namespace backspool
