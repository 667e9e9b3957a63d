// Line charts as SVG.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace backspool {

struct Point {
  double x = 0, y = 0;
  double spread = 0;  ///< Drawn as a bar from y - spread to y + spread.
};

struct Series {
  enum class Style : uint8_t { marked, line, dashed, faint, dots };
  /// How many colours there are, and one more: a grey that lies behind them.
  static constexpr size_t kColors = 8, kPale = SIZE_MAX;

  std::string name;  ///< One without a name is not in the legend.
  std::vector<Point> points;
  size_t color = 0;
  Style style = Style::marked;
};

using Tick = std::pair<double, std::string>;

struct Plot {
  std::string title, x_label, y_label;
  std::vector<Series> series;
  bool is_log_x = false, is_log_y = false;
  /// Labels to put on the x axis in place of round numbers.
  std::vector<Tick> x_ticks;

  std::string svg() const;
};

/// Such as "2.5k" and "120M".
std::string abbreviated(double value);

}  // namespace backspool
