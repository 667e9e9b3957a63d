// What a sweep's report says. Runs that differ only in their seed count as one variant.
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "framework/core/reporting.h"
#include "runs/sweeps/results.h"

namespace backspool {
namespace {

/// A run overfits if its validation loss ends this share above its lowest while training improves.
constexpr double kOverfitting = 0.01;
constexpr const char* kLossLabel = "Validation loss (nats a token)";

struct Variant {
  std::vector<std::string> values;
  std::string name;
  std::vector<const RunResult*> runs;

  /// The mean over the finished runs as y, and their sample deviation.
  Point mean(const std::function<double(const RunResult&)>& figure) const {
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
  Point best() const {
    return mean([](const RunResult& r) { return r.best.y; });
  }
  Point last() const { return mean(&RunResult::val_loss); }

  /// The mean over the runs that got as far as the longest.
  std::vector<Point> curve(std::vector<Point> History::*which, double x_scale = 1) const {
    std::vector<Point> points;
    std::vector<double> counts;
    for (const RunResult* run : runs) {
      const std::vector<Point>& own = run->history.*which;
      points.resize(std::max(points.size(), own.size()));
      counts.resize(points.size());
      for (size_t i = 0; i < own.size(); ++i)
        points[i] = {own[i].x * x_scale, points[i].y + (own[i].y - points[i].y) / ++counts[i]};
    }
    return points;
  }
};

std::string shown(Point p, int digits) {
  if (std::isnan(p.y)) return "";
  return fmt::format("{:.{}f}", p.y, digits) +
         (p.spread > 0 ? fmt::format(" ± {:.{}f}", p.spread, digits) : "");
}

class Report {
 public:
  Report(const Sweep& sweep, const std::vector<RunResult>& results)
      : sweep_(sweep), results_(results) {
    const auto varies = [&](size_t i) { return sweep.axes[i] != "seed" || sweep.axes.size() == 1; };
    for (size_t i = 0; i < sweep.axes.size(); ++i) {
      if (varies(i)) axes_.push_back(sweep.axes[i]);
    }
    for (const RunResult& result : results) {
      Variant own;
      for (size_t i = 0; i < sweep.axes.size(); ++i) {
        if (!varies(i)) continue;
        own.values.push_back(result.run->values[i]);
        own.name +=
            fmt::format("{}{} {}", own.name.empty() ? "" : ", ", sweep.axes[i], own.values.back());
      }
      const auto known = std::ranges::find(variants_, own.values, &Variant::values);
      (known != variants_.end() ? *known : variants_.emplace_back(own)).runs.push_back(&result);
    }
    for (const Variant& v : variants_) {
      if (!std::isnan(v.best().y) && (winner_ == nullptr || v.best().y < winner_->best().y))
        winner_ = &v;
    }
  }

  Document write() const {
    Document document(
        fmt::format("{}: a sweep over {}", sweep_.name, fmt::join(sweep_.axes, " and ")));
    document.paragraph(introduction());
    document.heading("Results");
    document.table(table(), winner_ != nullptr ? winner_ - variants_.data() + 1 : 0);
    document.list(findings());
    document.heading("Plots");
    document.plots({{"curves.svg", curves(false)},
                    {"loss_by_value.svg", by_value()},
                    {"loss_by_parameters.svg", by_parameters()},
                    {"loss_by_compute.svg", curves(true)}});
    std::vector<Document::Column> samples;
    for (const Variant& v : variants_) {
      const auto run = std::ranges::find_if(v.runs, &RunResult::is_finished);
      if (run != v.runs.end()) samples.push_back({v.name, (*run)->outcome.samples});
    }
    const Sampling& sampling = sweep_.runs[0].sampling.sampling;
    document.heading("Samples");
    document.paragraph(
        fmt::format("From each run's best checkpoint, at temperature {}.", sampling.temperature));
    document.columns(samples);
    document.heading("Method");
    document.paragraph(method());
    return document;
  }

 private:
  /// The value of a key that all runs share; empty if they differ.
  std::string shared(const std::string& key) const {
    std::set<std::vector<std::string>> values;
    for (const SweepRun& run : sweep_.runs) {
      const Settings all = run.plan.config.settings();
      values.insert(std::ranges::find(all, key, &Setting::key)->values);
    }
    if (values.size() > 1) return "";
    std::vector<std::string> one = *values.begin();
    for (std::string& value : one)
      value = key == "dataset" ? fs::path(value).filename().string() : value;
    return fmt::to_string(fmt::join(one, ", "));
  }

  std::string introduction() const {
    const Plan& plan = sweep_.runs[0].plan;
    std::string text = fmt::format("{} runs", results_.size());
    if (!shared("max_iters").empty())
      text += fmt::format(" of {} updates", format_count(plan.config.max_iters.value_or(0)));
    if (!shared("dataset").empty()) text += " on " + shared("dataset");
    if (!shared("dataset").empty() && !shared("tokenizer").empty())
      text += fmt::format(" ({} training tokens)", format_count(plan.data.train.size()));
    text += ". Losses are cross-entropy in nats a token; lower is better.";
    if (variants_.size() < results_.size())
      text += " Figures are means over seeds, ± their standard deviation.";
    return text;
  }

  std::string method() const {
    std::vector<std::string> fixed;
    for (const char* key : {"model",        "n_layer",       "n_head",
                            "n_embd",       "bias",          "dropout",
                            "block_size",   "batch_size",    "gradient_accumulation_steps",
                            "optimizer",    "learning_rate", "min_lr",
                            "warmup_iters", "beta1",         "beta2",
                            "weight_decay", "grad_clip",     "eval_interval",
                            "eval_iters",   "seed"}) {
      if (!shared(key).empty()) fixed.push_back(fmt::format("{} {}", key, shared(key)));
    }
    std::set<std::string> devices;
    for (const RunResult& result : results_) devices.insert(result.outcome.device);
    return fmt::format(
        "All runs share {}. Each run's config.yaml has every key. They ran on {}. Tokens/s counts "
        "the updates "
        "alone; the time also has evaluations, checkpoints and samples. Compute is 6 operations "
        "for each "
        "weight and token, plus attention.",
        fmt::join(fixed, ", "), fmt::join(devices, " and "));
  }

  Table table() const {
    Table rows = {axes_};
    rows[0].insert(rows[0].end(), {"Parameters", "Training loss", "Validation loss",
                                   "Best validation loss", "Tokens/s", "Time (s)", "Status"});
    for (const Variant& v : variants_) {
      std::set<std::string> statuses;
      for (const RunResult* run : v.runs)
        statuses.insert(overfits(*run) ? "overfits" : run->outcome.status);
      const double speed = v.mean([](const RunResult& r) { return r.outcome.tokens_per_s; }).y;
      auto& row = rows.emplace_back(v.values);
      row.insert(row.end(),
                 {format_count(v.runs[0]->parameters), shown(v.mean(&RunResult::train_loss), 3),
                  shown(v.last(), 3), shown(v.best(), 3),
                  std::isfinite(speed) ? format_count(std::llround(speed)) : "",
                  shown({.y = v.mean([](const RunResult& r) { return r.outcome.seconds; }).y}, 1),
                  fmt::to_string(fmt::join(statuses, ", "))});
    }
    return rows;
  }

  static bool overfits(const RunResult& r) {
    const auto then = std::ranges::find(r.history.train, r.best.x, &Point::x);
    return r.val_loss > r.best.y * (1 + kOverfitting) && then != r.history.train.end() &&
           r.train_loss < then->y;
  }

  std::vector<std::string> findings() const {
    std::vector<std::string> all;
    if (winner_ != nullptr)
      all.push_back(fmt::format("The lowest validation loss, {}, comes from {}.",
                                shown(winner_->best(), 3), winner_->name));
    if (axes_[0] == "seed" && results_.size() > 1) {
      Variant every;
      for (const RunResult& r : results_) every.runs.push_back(&r);
      all.push_back(
          fmt::format("Over all seeds, the mean validation loss is {} (standard deviation).",
                      shown(every.last(), 3)));
    }
    for (const RunResult& r : results_) {
      if (!r.is_finished())
        all.push_back(fmt::format("{} did not finish: {}.", r.run->name, r.outcome.message));
      if (!overfits(r)) continue;
      all.push_back(
          fmt::format("{} overfits: its validation loss was lowest at step {:.0f}, {:.3f}, and "
                      "rose to {:.3f} while its "
                      "training loss fell to {:.3f}.",
                      r.run->name, r.best.x, r.best.y, r.val_loss, r.train_loss));
    }
    return all;
  }

  Plot curves(bool by_compute) const {
    Plot plot{.title = by_compute ? "Loss against compute"
                                  : "Loss curves: validation, and dashed, training",
              .x_label = by_compute ? "Training compute (floating-point operations)" : "Updates",
              .y_label = by_compute ? kLossLabel : "Loss (nats a token)",
              .is_log_x = by_compute};
    double highest = 0;
    for (size_t i = 0; i < variants_.size(); ++i) {
      const Variant& v = variants_[i];
      const std::vector<Point> points =
          v.curve(&History::validation, by_compute ? v.runs[0]->flops_per_update : 1);
      plot.series.push_back({v.name, points, i, Series::Style::line});
      if (!by_compute)
        plot.series.push_back({"", v.curve(&History::train), i, Series::Style::dashed});
      for (size_t at = 1; at < points.size() && v.runs[0]->is_finished(); ++at)
        highest = std::max(highest, points[at].y);
    }
    if (highest > 0)
      plot.y_ceiling = highest * 1.1;  // The untrained loss would flatten all the rest.
    return plot;
  }

  /// The first key is the axis, and each combination of the others is a line.
  Plot by_value() const {
    Plot plot{.title = "Best loss against " + axes_[0], .x_label = axes_[0], .y_label = kLossLabel};
    bool is_numeric = axes_[0] != "seed";
    for (const Variant& v : variants_) {
      char* end = nullptr;
      const double x = std::strtod(v.values[0].c_str(), &end);
      is_numeric = is_numeric && *end == '\0' && std::isfinite(x);
      if (std::ranges::count(plot.x_ticks, v.values[0], &std::pair<double, std::string>::second) ==
          0)
        plot.x_ticks.emplace_back(x, v.values[0]);
    }
    for (size_t i = 0; i < plot.x_ticks.size() && !is_numeric; ++i)
      plot.x_ticks[i].first = static_cast<double>(i);
    const auto [least, most] = std::ranges::minmax(plot.x_ticks);
    plot.is_log_x = least.first > 0 && most.first >= 8 * least.first;
    for (const Variant& v : variants_) {
      const std::string name =
          v.name.substr(std::min(v.name.size(), axes_[0].size() + v.values[0].size() + 3));
      auto line = std::ranges::find(plot.series, name, &Series::name);
      if (line == plot.series.end()) {
        line = plot.series.insert(line, {name,
                                         {},
                                         plot.series.size(),
                                         is_numeric ? Series::Style::marked : Series::Style::dots});
      }
      line->points.push_back(v.best());
      line->points.back().x =
          std::ranges::find(plot.x_ticks, v.values[0], &std::pair<double, std::string>::second)
              ->first;
      std::ranges::sort(line->points, {}, &Point::x);
    }
    return plot;
  }

  Plot by_parameters() const {
    Plot plot{.title = "Best loss against size",
              .x_label = "Parameters",
              .y_label = kLossLabel,
              .is_log_x = true};
    for (const Variant& v : variants_) {
      Point point = v.best();
      point.x = static_cast<double>(v.runs[0]->parameters);
      plot.series.push_back({v.name, {point}, plot.series.size(), Series::Style::dots});
    }
    return plot;
  }

  const Sweep& sweep_;
  const std::vector<RunResult>& results_;
  std::vector<std::string> axes_;
  std::vector<Variant> variants_;
  const Variant* winner_ = nullptr;
};

}  // namespace

Document report_on(const Sweep& sweep, const std::vector<RunResult>& results) {
  return Report(sweep, results).write();
}

}  // namespace backspool
