// What a sweep's report says.
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "framework/core/reporting.h"
#include "runs/sweeps/comparison.h"

namespace backspool {
namespace {

/// A run overfits if its validation loss ends this share above its lowest while training improves.
constexpr double kOverfitting = 0.01;
constexpr size_t kMostRivals = 3;

std::string shown(Point p, int digits) {
  if (std::isnan(p.y)) return "";
  return fmt::format("{:.{}f}", p.y, digits) +
         (p.spread > 0 ? fmt::format(" ± {:.{}f}", p.spread, digits) : "");
}

std::string shown_count(double count) {
  return std::isfinite(count) ? format_count(std::llround(count)) : "";
}

std::string with_unit(const std::string& number, std::string_view noun) {
  return fmt::format("{} {}{}", number, noun, number == "1" ? "" : "s");
}

double tokens_seen(const RunResult& r) { return static_cast<double>(r.tokens); }

bool overfits(const RunResult& r) {
  const auto then = std::ranges::find(r.history.train, r.best.x, &Point::x);
  return r.val_loss > r.best.y * (1 + kOverfitting) && then != r.history.train.end() &&
         r.train_loss < then->y;
}

class Report {
 public:
  Report(const Sweep& sweep, const std::vector<RunResult>& results)
      : sweep_(sweep), all_(sweep, results), results_(all_.results) {}

  Document write() const {
    Document document(
        results_.size() == 1
            ? fmt::format("{}: {}", sweep_.name, all_.variants[0].name)
            : fmt::format("{}: a sweep over {}", sweep_.name,
                          fmt::join(sweep_.axes, sweep_.axes.size() > 2 ? ", " : " and ")));
    document.paragraph(introduction());
    document.heading("Results");
    const bool has_winner = all_.rankings.size() == 1;
    document.table(table(), has_winner ? all_.rankings[0][0] - all_.variants.data() + 1 : 0);
    document.list(findings());
    document.heading("Plots");
    if (all_.variants.size() > Series::kColors)
      document.paragraph("Where colours run out, all but the best are grey.");
    document.plots(plots_of(all_));
    std::vector<Document::Column> samples;
    for (const Variant& v : all_.variants) {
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
    std::set<int64_t> steps, sizes;
    std::set<double> seen;
    std::set<std::string> tokenizers;
    for (const RunResult& r : results_) {
      const Plan& own = r.run->plan;
      sizes.insert(own.data.train.size());
      if (r.is_finished()) {
        steps.insert(r.steps);
        seen.insert(tokens_seen(r));
      }
      if (!own.model.tokenizer) continue;
      tokenizers.insert(fmt::format("{} ({} tokens)", own.config.tokenizer,
                                    format_count(own.model.tokenizer->size())));
    }
    std::string text = with_unit(std::to_string(results_.size()), "run");
    if (steps.size() == 1) text += " of " + with_unit(format_count(*steps.begin()), "update");
    if (!plan.config.max_iters && !shared("max_minutes").empty()) {
      text += (steps.size() == 1 ? " in " : " of ") + with_unit(shared("max_minutes"), "minute") +
              (results_.size() > 1 ? " each" : "");
    }
    if (!shared("dataset").empty()) text += " on " + shared("dataset");
    if (sizes.size() == 1)
      text += fmt::format(" ({} training tokens)", format_count(plan.data.train.size()));
    if (!tokenizers.empty()) {
      text += fmt::format(", with the tokenizer{} {}", tokenizers.size() > 1 ? "s" : "",
                          fmt::join(tokenizers, ", "));
    }
    if (seen.size() == 1)
      text += fmt::format(". {} saw {} tokens", results_.size() > 1 ? "Each" : "It",
                          shown_count(*seen.begin()));
    text += fmt::format(". {}; {} is better.", all_.measure.meaning,
                        all_.measure.is_gain ? "higher" : "lower");
    if (all_.variants.size() < results_.size())
      text += " Figures are means over seeds, ± their standard deviation.";
    return text;
  }

  std::string method() const {
    std::vector<std::string> fixed;
    for (const char* key : {"model",
                            "n_layer",
                            "n_head",
                            "n_embd",
                            "bias",
                            "dropout",
                            "block_size",
                            "batch_size",
                            "gradient_accumulation_steps",
                            "examples_per_update",
                            "optimizer",
                            "learning_rate",
                            "min_lr",
                            "lr_schedule",
                            "warmup_iters",
                            "beta1",
                            "beta2",
                            "weight_decay",
                            "grad_clip",
                            "eval_interval",
                            "eval_iters",
                            "seed"}) {
      if (!shared(key).empty()) fixed.push_back(fmt::format("{} {}", key, shared(key)));
    }
    if (shared("optimizer") == "muon" && !shared("muon_lr").empty())
      fixed.push_back("muon_lr " + shared("muon_lr"));
    const ObjectiveSpec& objective = sweep_.runs[0].plan.config.objective;
    for (const char* key : {"objective", "dpo_beta", "sft_weight", "distill_temperature",
                            "num_generations", "max_new_tokens", "temperature", "kl_beta"}) {
      if (!objective.is_next_token() && objective.uses(key) && !shared(key).empty())
        fixed.push_back(fmt::format("{} {}", key, shared(key)));
    }
    std::set<std::string> devices;
    for (const RunResult& result : results_) devices.insert(result.outcome.device);
    return fmt::format(
        "All runs share {}. Each run's config.yaml has every key. They ran on {}. Tokens/s and the "
        "plot against time count the updates alone; the table's time also has evaluations, "
        "checkpoints and samples. Compute is 6 operations for each weight and token, plus "
        "attention{}. A curve with several evaluations begins at the first after an update.",
        fmt::join(fixed, ", "), fmt::join(devices, " and "),
        objective.is_next_token() ? "" : ", without drawing replies or any second model");
  }

  static std::string size_of_model(const RunResult& run) {
    std::string all = format_count(run.parameters);
    if (run.active_parameters == run.parameters) return all;
    return fmt::format("{} ({} active)", all, format_count(run.active_parameters));
  }

  Table table() const {
    const std::string loss = all_.is_per_byte ? "bits per byte" : all_.measure.name;
    Table rows = {all_.axes};
    rows[0].insert(rows[0].end(),
                   {"Parameters", "Tokens seen", "Training " + loss, "Validation " + loss,
                    "Best validation " + loss, "Tokens/s", "Time (s)", "Status"});
    for (const Variant& v : all_.variants) {
      std::set<std::string> statuses;
      for (const RunResult* run : v.runs)
        statuses.insert(overfits(*run) ? "overfits" : run->outcome.status);
      auto& row = rows.emplace_back(v.values);
      row.insert(row.end(),
                 {size_of_model(*v.runs[0]), shown_count(v.mean(tokens_seen).y),
                  shown(v.mean_loss(&RunResult::train_loss), 3),
                  shown(v.mean_loss(&RunResult::val_loss), 3), shown(v.best(), 3),
                  shown_count(v.mean([](const RunResult& r) { return r.outcome.tokens_per_s; }).y),
                  shown({.y = v.mean([](const RunResult& r) { return r.outcome.seconds; }).y}, 1),
                  fmt::to_string(fmt::join(statuses, ", "))});
    }
    if (all_.measure.is_gain) {  // It has no figure for the training data.
      for (auto& row : rows) row.erase(row.begin() + std::ssize(all_.axes) + 2);
    }
    return rows;
  }

  /// Whether seeds could account for the winner's lead: two runs differ by the root of the sum of
  /// their variances.
  static std::string margin_of(const std::vector<const Variant*>& ranking) {
    if (ranking[1]->cost() == ranking[0]->cost())
      return fmt::format("It ties with {}, so the sweep does not tell them apart.",
                         ranking[1]->name);
    const Point best = ranking[0]->best();
    std::vector<std::string> close;
    for (const Variant* rival : std::span(ranking).subspan(1)) {
      if (rival->cost() - ranking[0]->cost() <= std::hypot(best.spread, rival->best().spread))
        close.push_back(rival->name);
    }
    const std::string lead = fmt::format("Its lead over {} is {:.3f}", ranking[1]->name,
                                         ranking[1]->cost() - ranking[0]->cost());
    if (ranking[0]->runs.size() == 1)
      return lead + ", from one seed each. Sweep seed as well to tell that from chance.";
    if (close.empty()) return lead + ", which is more than seeds differ by.";
    if (close.size() > kMostRivals + 1) {
      close[kMostRivals] = fmt::format("and {} more", close.size() - kMostRivals);
      close.resize(kMostRivals + 1);
    }
    return fmt::format(
        "It is within the seeds' spread of {}, so the sweep does not tell them apart.",
        fmt::join(close, "; "));
  }

  /// Empty if the winner has values on both sides of it, or the key takes none beyond it.
  std::string edge_of(const std::vector<const Variant*>& ranking, size_t axis) const {
    const Variant& winner = *ranking[0];
    const std::optional<double> own = all_.number_of(winner, axis);
    if (!own || (ranking.size() > 1 && ranking[1]->cost() == winner.cost())) return "";
    bool has_lower = false, has_higher = false;
    for (const Variant& rival : all_.variants) {
      if (!rival.runs[0]->compares_with(*winner.runs[0])) continue;
      has_lower = has_lower || all_.number_of(rival, axis) < own;
      has_higher = has_higher || all_.number_of(rival, axis) > own;
    }
    TrainConfig defaults;
    const Options options = defaults.options();
    const Option& key = options.at(all_.axes[axis]);
    if (has_lower == has_higher || *own == (has_lower ? key.most : key.least) || key.is_flag())
      return "";
    return fmt::format("The best {}, {}, is at the edge of the grid, so a {} one may do better.",
                       key.name, winner.values[axis], has_lower ? "larger" : "smaller");
  }

  std::string keys_that_change_formula() const {
    std::set<std::string> keys;
    for (const RunResult& r : results_) {
      for (const auto& [key, value] : r.formula) {
        const auto first = results_[0].formula.find(key);
        if (first != results_[0].formula.end() && first->second != value) keys.insert(key);
      }
    }
    return fmt::to_string(fmt::join(keys, " and "));
  }

  std::vector<std::string> verdicts() const {
    std::vector<std::string> said;
    const bool is_split = all_.rankings.size() > 1;
    const std::string keys = keys_that_change_formula();
    if (!keys.empty()) {
      said.push_back(fmt::format(
          "The runs differ in {}, which changes what is measured, so their figures do not compare. "
          "Score them all in one way with `backspool eval`.",
          keys));
    }
    if (is_split && (keys.empty() || !std::ranges::all_of(results_, [&](const RunResult& r) {
                       return r.formula != results_[0].formula || r.shares_text_with(results_[0]);
                     }))) {
      said.emplace_back(
          "The runs were validated on different text, so their losses do not compare. Give them "
          "one val_dataset, and the same keys for reading it.");
    }
    std::set<int64_t> rows;
    for (const RunResult& r : results_) {
      const Plan& plan = r.run->plan;
      rows.insert(std::min(plan.config.evaluated_rows(),
                           plan.config.objective.takes_groups() ? plan.groups(true) : INT64_MAX));
    }
    if (rows.size() > 1) {
      said.push_back(fmt::format(
          "The runs were validated on samples of {} to {} sequences, eval_iters x batch_size, so a "
          "small lead may be chance. `backspool eval` scores runs on all of the text.",
          *rows.begin(), *rows.rbegin()));
    }
    for (const auto& ranking : all_.rankings) {
      if (is_split && ranking.size() == 1) continue;
      said.push_back(fmt::format("{} {} validation {}, {}{}, comes from {}.",
                                 !is_split      ? "The"
                                 : keys.empty() ? "On its own text, the"
                                                : "Among the runs that compare with it, the",
                                 all_.measure.is_gain ? "highest" : "lowest", all_.measure.name,
                                 shown(ranking[0]->best(), 3),
                                 all_.is_per_byte ? " bits per byte" : "", ranking[0]->name));
      const ScoredText& text = ranking[0]->runs[0]->held_out;
      if (!all_.is_per_byte && text.bytes > 0 &&
          ranking[0]->runs[0]->run->plan.config.objective.is_next_token())
        said.back() +=
            fmt::format(" That is {:.3f} bits per byte.", text.bits_per_byte(ranking[0]->best().y));
      const Point start = ranking[0]->mean_loss([](const RunResult& run) {
        return run.history.validation.empty() ? RunState::kNone : run.history.validation[0].y;
      });
      if (all_.measure.is_gain ? ranking[0]->best().y < start.y : ranking[0]->best().y > start.y) {
        said.back() +=
            fmt::format(" It started from {}, so training made it worse.", shown(start, 3));
      }
      if (ranking.size() > 1 && all_.axes[0] != "seed") said.back() += " " + margin_of(ranking);
      for (size_t axis = 0; axis < all_.axes.size(); ++axis) said.push_back(edge_of(ranking, axis));
    }
    std::erase(said, "");
    return said;
  }

  /// A run that was extended keeps its first schedule, which one planned for the whole length
  /// lacks.
  std::string extensions() const {
    std::set<int64_t> lengths, ends;
    std::vector<std::string> names;
    for (const RunResult& r : results_) {
      if (r.outcome.extended_from == 0) continue;
      lengths.insert(r.outcome.extended_from);
      ends.insert(r.steps);
      names.push_back(r.run->name);
    }
    if (names.empty()) return "";
    const bool is_even =
        names.size() == results_.size() &&
        (lengths.size() == 1 || ends.size() > 1 || !sweep_.runs[0].plan.config.max_iters);
    return fmt::format(
        "{} extended after a schedule for {} updates.{}",
        is_even ? "All runs were"
                : fmt::format("{} {}", fmt::join(names, "; "), names.size() > 1 ? "were" : "was"),
        fmt::join(lengths, " or "),
        is_even ? "" : " The schedules therefore differ; --overwrite trains all runs alike.");
  }

  std::vector<std::string> findings() const {
    std::vector<std::string> said = verdicts();
    if (all_.axes[0] == "seed" && results_.size() > 1) {
      Variant every{.units_per_nat = all_.measure.is_gain ? -1.0 : 1.0};
      for (const RunResult& r : results_) every.runs.push_back(&r);
      said.push_back(
          fmt::format("Over all seeds, the mean validation {} is {} (standard deviation).",
                      all_.measure.name, shown(every.mean_loss(&RunResult::val_loss), 3)));
    }
    if (!extensions().empty()) said.push_back(extensions());
    for (const RunResult& r : results_) {
      if (!r.is_finished())
        said.push_back(fmt::format("{} did not finish: {}.", r.run->name, r.outcome.message));
      if (!overfits(r)) continue;
      const double unit = all_.is_per_byte ? r.held_out.bits_per_byte(1) : 1;
      said.push_back(fmt::format(
          "{} overfits: its validation loss was lowest at step {:.0f}, {:.3f}, and rose to {:.3f} "
          "while its training loss fell to {:.3f}.",
          r.run->name, r.best.x, r.best.y * unit, r.val_loss * unit, r.train_loss * unit));
    }
    return said;
  }

  const Sweep& sweep_;
  Comparison all_;
  const std::vector<RunResult>& results_;
};

}  // namespace

Document report_on(const Sweep& sweep, const std::vector<RunResult>& results) {
  return Report(sweep, results).write();
}

}  // namespace backspool
