// A sweep's results as its report sees them.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "runs/sweeps/results.h"

namespace backspool {

/// The runs that differ only in their seed.
struct Variant {
  using Figure = std::function<double(const RunResult&)>;

  /// The mean over the finished runs as y, and their sample deviation.
  Point mean(const Figure& figure) const;
  /// The same for a loss, in the comparison's unit.
  Point mean_loss(const Figure& figure) const;
  Point best() const;
  /// The mean of the finished runs' curves, each stretched to their mean length.
  std::vector<Point> curve(std::vector<Point> History::*which) const;

  std::vector<std::string> values;
  std::string name;
  std::vector<const RunResult*> runs;
  double units_per_nat = 1;
};

struct Comparison {
  Comparison(const Sweep& sweep, const std::vector<RunResult>& results);
  Comparison(const Comparison&) = delete;
  Comparison& operator=(const Comparison&) = delete;

  std::string_view unit() const { return is_per_byte ? "bits per byte" : "nats a token"; }
  /// Such as "n_layer 2, bias true", without the axis `except`.
  std::string name_of(const Variant& variant, size_t except = SIZE_MAX) const;
  /// A variant's value on an axis, if all there are numbers on a scale.
  std::optional<double> number_of(const Variant& variant, size_t axis) const;

  bool is_per_byte;
  std::vector<std::string> axes;  ///< The swept keys, without `seed` unless it is alone.
  std::vector<Variant> variants;
  /// For each text that was held out, the variants with a loss on it, the best first.
  std::vector<std::vector<const Variant*>> rankings;
};

/// By the names of their files.
std::vector<std::pair<std::string, Plot>> plots_of(const Comparison& comparison);

}  // namespace backspool
