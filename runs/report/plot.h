// Line charts as SVG.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace backspool {

struct Point {
  double x = 0, y = 0;
  double spread = 0;  ///< Drawn as a bar from y - spread to y + spread.
};

struct Series {
  enum class Style : uint8_t { marked, line, dashed, faint, dots };

  std::string name;  ///< One without a name is not in the legend.
  std::vector<Point> points;
  size_t color = 0;
  Style style = Style::marked;
};

struct Plot {
  std::string title, x_label, y_label;
  std::vector<Series> series;
  bool is_log_x = false;
  /// Labels to put on the x axis in place of round numbers.
  std::vector<std::pair<double, std::string>> x_ticks;
  double y_ceiling = 1e300;  ///< What lies above is cut off.

  std::string svg() const;
};

/// For HTML and SVG, in text or in an attribute.
std::string escaped(std::string_view text);

/// Such as "2.5k" and "120M".
std::string abbreviated(double value);

}  // namespace backspool
