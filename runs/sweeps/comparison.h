// A sweep's results as its report sees them.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "runs/sweeps/results.h"

namespace backspool {

/// What a sweep's runs are ranked by.
struct Measure {
  std::string name = "loss", unit;  ///< There may be no unit.
  std::string meaning;              ///< As a sentence, without its stop.
  bool is_gain = false;             ///< Higher is better, and the runs' losses are minus it.
};

/// The runs that differ only in their seed.
struct Variant {
  using Figure = std::function<double(const RunResult&)>;

  /// The mean over the finished runs as y, and their sample deviation.
  Point mean(const Figure& figure) const;
  /// The same for a loss, in the comparison's unit.
  Point mean_loss(const Figure& figure) const;
  Point best() const;
  /// `best`, with such a sign that lower is better.
  double cost() const { return units_per_nat < 0 ? 0 - best().y : best().y; }
  /// The mean of the finished runs' curves, each stretched to their mean length.
  std::vector<Point> curve(std::vector<Point> History::*which) const;

  std::vector<std::string> values;
  std::string name;
  std::vector<const RunResult*> runs;
  double units_per_nat = 1;  ///< For a gain, -1.
};

struct Comparison {
  Comparison(const Sweep& sweep, std::vector<RunResult> of_runs);
  Comparison(const Comparison&) = delete;
  Comparison& operator=(const Comparison&) = delete;

  /// Such as "n_layer 2, bias true", without the axis `except`.
  std::string name_of(const Variant& variant, size_t except = SIZE_MAX) const;
  /// A variant's value on an axis, if all there are numbers on a scale.
  std::optional<double> number_of(const Variant& variant, size_t axis) const;

  std::vector<RunResult> results;
  bool is_per_byte;
  Measure measure;
  std::vector<std::string> axes;  ///< The swept keys, without `seed` unless it is alone.
  std::vector<Variant> variants;
  /// For each held-out text and formula, the variants with a loss on it, the best first.
  std::vector<std::vector<const Variant*>> rankings;
};

/// By the names of their files.
std::vector<std::pair<std::string, Plot>> plots_of(const Comparison& comparison);

}  // namespace backspool
