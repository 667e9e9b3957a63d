// The plots of a sweep's report. No point lies outside its axes.
#include <algorithm>
#include <cmath>

#include "runs/sweeps/comparison.h"

namespace backspool {
namespace {

using Style = Series::Style;

std::string capitalised(std::string word) {
  word[0] = static_cast<char>(std::toupper(word[0]));
  return word;
}

std::string label_of(const Measure& measure) {
  return measure.unit.empty() ? measure.name : fmt::format("{} ({})", measure.name, measure.unit);
}

std::string loss_label(const Comparison& all) { return "Validation " + label_of(all.measure); }

/// A variant's series, in the same colour on every plot. Where colours would run out, only the
/// best few have a colour and a name.
Series series_for(const Comparison& all, const Variant& variant, Style style) {
  if (all.variants.size() <= Series::kColors)
    return {variant.name, {}, static_cast<size_t>(&variant - all.variants.data()), style};
  const auto rank = static_cast<size_t>(std::ranges::count_if(all.variants, [&](const Variant& v) {
    return std::pair(v.cost(), &v) < std::pair(variant.cost(), &variant);
  }));
  return rank < Series::kColors ? Series{variant.name, {}, rank, style}
                                : Series{"", {}, Series::kPale, style};
}

/// `per_update` is what an update costs, in the x axis's unit.
Plot curves_of(const Comparison& all, std::string title, std::string x_label,
               const Variant::Figure& per_update, bool with_training = false) {
  Plot plot{std::move(title), std::move(x_label),
            with_training ? capitalised(label_of(all.measure)) : loss_label(all)};
  double lowest = INFINITY, highest = 0, shortest = INFINITY, longest = 0;
  for (const Variant& variant : all.variants) {
    for (const auto which : {&History::validation, &History::train}) {
      const bool is_training = which == &History::train;
      std::vector<Point> points = variant.curve(which);
      if (points.empty() || (is_training && !with_training)) continue;
      // The loss before any update is in every run's log, and would flatten all the rest.
      if (points.size() > 2) points.erase(points.begin());
      for (Point& point : points) {
        point.x *= variant.mean(per_update).y;
        lowest = std::min(lowest, point.y);
        highest = std::max(highest, point.y);
      }
      shortest = std::min(shortest, points[0].x > 0 ? points.back().x : 0);
      longest = std::max(longest, points.back().x);
      Series series = series_for(all, variant, is_training ? Style::dashed : Style::line);
      if (is_training) series.name.clear();
      if (points.size() == 1) series.style = Style::dots;
      series.points = std::move(points);
      plot.series.push_back(std::move(series));
    }
  }
  plot.is_log_x = shortest > 0 && longest > 4 * shortest;
  plot.is_log_y = lowest > 0 && highest > 3 * lowest;
  return plot;
}

/// Each combination of the other keys is a line. If those are too many, one line joins the best.
Plot against_key(const Comparison& all, size_t axis) {
  Plot plot{fmt::format("Best {} against {}", all.measure.name, all.axes[axis]), all.axes[axis],
            loss_label(all)};
  const Style style = all.number_of(all.variants[0], axis) ? Style::marked : Style::dots;
  for (const Variant& variant : all.variants) {
    const std::string& value = variant.values[axis];
    auto tick = std::ranges::find(plot.x_ticks, value, &Tick::second);
    if (tick == plot.x_ticks.end()) {
      const auto place = static_cast<double>(plot.x_ticks.size());
      tick = plot.x_ticks.emplace(tick, all.number_of(variant, axis).value_or(place), value);
    }
    const std::string others = all.name_of(variant, axis);
    auto line = std::ranges::find(plot.series, others, &Series::name);
    if (line == plot.series.end())
      line = plot.series.insert(line, {others, {}, plot.series.size(), style});
    line->points.emplace_back(variant.best()).x = tick->first;
  }
  if (plot.series.size() > Series::kColors) {
    Series best{"the best over the other keys", plot.series[0].points, 0, style};
    for (Series& line : plot.series) {
      for (size_t i = 0; i < line.points.size(); ++i) {
        const double own = line.points[i].y, known = best.points[i].y;
        if (std::isnan(known) || (all.measure.is_gain ? own > known : own < known))
          best.points[i] = line.points[i];
      }
      line.name.clear();
      line.color = Series::kPale;
    }
    plot.series.push_back(std::move(best));
  }
  for (Series& line : plot.series) std::ranges::sort(line.points, {}, &Point::x);
  const auto [least, most] = std::ranges::minmax(plot.x_ticks);
  plot.is_log_x = least.first > 0 && most.first >= 4 * least.first;
  return plot;
}

Plot against_size(const Comparison& all) {
  Plot plot{"Best " + all.measure.name + " against size", "Parameters", loss_label(all), {}, true};
  for (const Variant& variant : all.variants) {
    Series& dot = plot.series.emplace_back(series_for(all, variant, Style::dots));
    dot.points.emplace_back(variant.best()).x = static_cast<double>(variant.runs[0]->parameters);
  }
  return plot;
}

}  // namespace

std::vector<std::pair<std::string, Plot>> plots_of(const Comparison& comparison) {
  const auto tokens = [](const RunResult& r) {
    return static_cast<double>(r.tokens) / static_cast<double>(std::max<int64_t>(r.steps, 1));
  };
  const std::string name = capitalised(comparison.measure.name);
  const bool has_training = !comparison.measure.is_gain;
  const auto flops = [&](const RunResult& r) { return tokens(r) * r.flops_per_token; };
  const auto seconds = [&](const RunResult& r) { return tokens(r) / r.outcome.tokens_per_s; };
  std::vector<std::pair<std::string, Plot>> plots;
  if (comparison.variants.size() > 1) {
    for (size_t axis = 0; axis < comparison.axes.size(); ++axis) {
      plots.emplace_back(fmt::format("loss_by_{}.svg", axis == 0 ? "value" : comparison.axes[axis]),
                         against_key(comparison, axis));
    }
    plots.emplace_back("loss_by_parameters.svg", against_size(comparison));
  }
  plots.insert(
      plots.end(),
      {{"curves.svg",
        curves_of(
            comparison,
            name + (has_training ? " curves: validation, and dashed, training" : " curves"),
            "Updates", [](const RunResult&) { return 1.0; }, has_training)},
       {"loss_by_tokens.svg",
        curves_of(comparison, name + " against tokens", "Tokens seen", tokens)},
       {"loss_by_compute.svg",
        curves_of(comparison, name + " against compute", "Training compute (FLOPs)", flops)},
       {"loss_by_seconds.svg",
        curves_of(comparison, name + " against time", "Seconds of updates", seconds)}});
  return plots;
}

}  // namespace backspool
