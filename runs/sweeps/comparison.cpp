#include "runs/sweeps/comparison.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

namespace backspool {
namespace {

/// On the straight line between the points on either side.
double height_at(const std::vector<Point>& curve, double x) {
  const auto after = std::ranges::lower_bound(curve, x, {}, &Point::x);
  if (after == curve.begin() || after == curve.end())
    return (after == curve.end() ? curve.back() : curve.front()).y;
  const Point& before = *(after - 1);
  return std::lerp(before.y, after->y, (x - before.x) / (after->x - before.x));
}

std::optional<double> finite_number(const std::string& text) {
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  if (text.empty() || *end != '\0' || !std::isfinite(number)) return std::nullopt;
  return number;
}

bool all_have(const std::vector<RunResult>& results, std::string_view objective) {
  return std::ranges::all_of(results, [&](const RunResult& r) {
    return r.run->plan.config.objective.description().starts_with(objective);
  });
}

/// DPO's keys scale its loss, so where they differ, only its accuracy compares.
bool needs_accuracy(const std::vector<RunResult>& results) {
  return all_have(results, "dpo") && std::ranges::any_of(results, [&](const RunResult& r) {
           return r.formula != results[0].formula;
         });
}

Measure measure_of(const std::vector<RunResult>& results, bool is_per_byte) {
  if (is_per_byte)
    return {"loss", "bits per byte",
            "Losses are cross-entropy in bits per byte, because the runs' tokens differ"};
  if (all_have(results, "next_token"))
    return {"loss", "nats a token", "Losses are cross-entropy in nats a token"};
  if (all_have(results, "grpo"))
    return {"reward", "", "Rewards are those of greedy replies to held-out prompts", true};
  if (needs_accuracy(results))
    return {"reward accuracy", "",
            "DPO's loss depends on the swept keys, so runs are compared by the reward accuracy of "
            "their best checkpoints",
            true};
  if (all_have(results, "dpo")) return {"loss", "nats a pair", "Losses are DPO's, in nats a pair"};
  if (all_have(results, "distill"))
    return {"loss", "nats a token", "Losses are distillation's, in nats a token"};
  return {"loss", "", "Losses are those of each run's own objective"};
}

}  // namespace

Point Variant::mean(const Figure& figure) const {
  std::vector<double> all;
  for (const RunResult* run : runs) {
    if (run->is_finished()) all.push_back(figure(*run));
  }
  const auto count = static_cast<double>(all.size());
  Point point{.y = all.empty() ? RunState::kNone : 0};
  for (const double value : all) point.y += value / count;
  for (const double value : all)
    point.spread += count > 1 ? (value - point.y) * (value - point.y) / (count - 1) : 0;
  point.spread = std::sqrt(point.spread);
  return point;
}

Point Variant::mean_loss(const Figure& figure) const {
  return mean([&](const RunResult& run) { return figure(run) * units_per_nat; });
}

Point Variant::best() const {
  return mean_loss([](const RunResult& run) { return run.best.y; });
}

std::vector<Point> Variant::curve(std::vector<Point> History::*which) const {
  const auto first = std::ranges::find_if(runs, &RunResult::is_finished);
  if (first == runs.end()) return {};
  std::vector<Point> points = (*first)->history.*which;
  const double steps = mean(&RunResult::steps).y;
  for (Point& point : points) {
    const double share = point.x / std::max(static_cast<double>((*first)->steps), 1.0);
    point.x = share * steps;
    point.y = mean_loss([&](const RunResult& run) {
                const std::vector<Point>& own = run.history.*which;
                return own.empty() ? RunState::kNone
                                   : height_at(own, share * static_cast<double>(run.steps));
              }).y;
  }
  return points;
}

Comparison::Comparison(const Sweep& sweep, std::vector<RunResult> of_runs)
    : results(std::move(of_runs)),
      is_per_byte(sweep.mixes_tokenizers()),
      measure(measure_of(results, is_per_byte)) {
  if (needs_accuracy(results))
    std::ranges::transform(results, results.begin(), &RunResult::by_accuracy);
  const auto without_seed = [&](std::vector<std::string> row) {
    const auto seed = std::ranges::find(sweep.axes, "seed");
    if (seed != sweep.axes.end() && row.size() > 1)
      row.erase(row.begin() + (seed - sweep.axes.begin()));
    return row;
  };
  axes = without_seed(sweep.axes);
  for (const RunResult& result : results) {
    Variant own{.values = without_seed(result.run->values),
                .units_per_nat = is_per_byte       ? result.held_out.bits_per_byte(1)
                                 : measure.is_gain ? -1
                                                   : 1};
    own.name = name_of(own);
    const auto known = std::ranges::find(variants, own.values, &Variant::values);
    (known != variants.end() ? *known : variants.emplace_back(own)).runs.push_back(&result);
  }
  for (const Variant& variant : variants) {
    if (std::isnan(variant.best().y)) continue;
    const auto peers = std::ranges::find_if(rankings, [&](const auto& ranking) {
      return ranking[0]->runs[0]->compares_with(*variant.runs[0]);
    });
    (peers != rankings.end() ? *peers : rankings.emplace_back()).push_back(&variant);
  }
  for (auto& ranking : rankings) std::ranges::stable_sort(ranking, {}, &Variant::cost);
}

std::string Comparison::name_of(const Variant& variant, size_t except) const {
  std::string name;
  for (size_t i = 0; i < axes.size(); ++i) {
    if (i != except) name += (name.empty() ? "" : ", ") + axes[i] + " " + variant.values[i];
  }
  return name;
}

std::optional<double> Comparison::number_of(const Variant& variant, size_t axis) const {
  const bool is_scale =
      axes[axis] != "seed" && std::ranges::all_of(variants, [&](const Variant& v) {
        return finite_number(v.values[axis]).has_value();
      });
  return is_scale ? finite_number(variant.values[axis]) : std::nullopt;
}

}  // namespace backspool
