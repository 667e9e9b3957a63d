#include "runs/report/plot.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "runs/report/escape.h"

namespace backspool {
namespace {

constexpr double kWidth = 640, kLeft = 64, kRight = 616, kTop = 44, kBottom = 330, kLegendTop = 396,
                 kLetter = 6.8;
constexpr size_t kMostPoints = 600;
/// Told apart with any kind of colour vision.
constexpr std::array<const char*, Series::kColors> kPalette = {
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#882255"};

struct Axis {
  double low = INFINITY, high = -INFINITY;
  double from, to;  ///< In pixels.
  bool is_log = false;

  double scaled(double value) const { return is_log ? std::log10(value) : value; }
  void include(double value) {
    low = std::min(low, scaled(value));
    high = std::max(high, scaled(value));
  }
  void pad(double share) {
    if (low > high) {
      low = 0;
      high = 1;
    }
    const double margin = high - low > 1e-9 * std::abs(high)
                              ? (high - low) * share
                              : std::max(std::abs(high) * 0.04, 0.01);
    low -= margin;
    high += margin;
  }
  double pixel(double value) const {
    return from + (scaled(value) - low) / (high - low) * (to - from);
  }

  std::vector<Tick> ticks() const {
    std::vector<Tick> all;
    if (is_log && high - low > 0.8) {
      for (int power = static_cast<int>(std::floor(low)); power < high; ++power) {
        for (const double digit : high - low > 3 ? std::vector{1.0} : std::vector{1.0, 2.0, 5.0}) {
          const double value = digit * std::pow(10, power);
          if (scaled(value) >= low && scaled(value) <= high)
            all.emplace_back(value, abbreviated(value));
        }
      }
      return all;
    }
    const double first = is_log ? std::pow(10, low) : low,
                 last = is_log ? std::pow(10, high) : high;
    const double power = std::pow(10, std::floor(std::log10((last - first) / 4))),
                 rough = (last - first) / 4 / power;
    const double step = power * (rough >= 5 ? 5 : rough >= 2 ? 2 : 1);
    for (auto i = static_cast<int64_t>(std::ceil(first / step));
         static_cast<double>(i) * step <= last; ++i) {
      all.emplace_back(static_cast<double>(i) * step, abbreviated(static_cast<double>(i) * step));
    }
    return all;
  }
};

/// The finite points, averaged in runs if there are too many to see.
std::vector<Point> thinned(std::vector<Point> points, bool is_log_x) {
  std::erase_if(points, [&](const Point& p) {
    return !(std::abs(p.x) < 1e100 && std::abs(p.y) < 1e100) || (is_log_x && p.x <= 0);
  });
  const size_t run = (points.size() + kMostPoints - 1) / kMostPoints;
  if (run <= 1) return points;
  std::vector<Point> means((points.size() + run - 1) / run);
  for (size_t i = 0; i < points.size(); ++i) {
    const auto count = static_cast<double>(std::min(run, points.size() - i / run * run));
    means[i / run].x += points[i].x / count;
    means[i / run].y += points[i].y / count;
  }
  return means;
}

std::string label(double x, double y, std::string_view text, std::string_view attributes) {
  return fmt::format("<text x=\"{:.1f}\" y=\"{:.1f}\" {}>{}</text>\n", x, y, attributes,
                     escaped(text));
}

std::string path(std::string_view steps, std::string_view attributes) {
  return fmt::format("<path d=\"{}\" fill=\"none\" {}/>\n", steps, attributes);
}

const char* color_of(const Series& series) {
  return series.color == Series::kPale ? "#cccccc" : kPalette[series.color % kPalette.size()];
}

/// The end of `text`, as much as fits in `width` pixels.
std::string fitted(const std::string& text, double width) {
  const auto room = static_cast<size_t>(std::max(width / kLetter, 6.0));
  if (text.size() <= room) return text;
  size_t first = text.size() - room + 1;
  while ((text[first] & 0xc0) == 0x80) ++first;
  return "…" + text.substr(first);
}

std::string stroke_of(const Series& series) {
  using Style = Series::Style;
  return fmt::format(R"(stroke="{}" stroke-linejoin="round" {})", color_of(series),
                     series.style == Style::faint ? R"(stroke-opacity="0.3")"
                     : series.style == Style::dashed
                         ? R"(stroke-width="1.2" stroke-dasharray="4 3")"
                         : R"(stroke-width="2")");
}

std::string draw(const Series& series, const Axis& x, const Axis& y) {
  const bool has_marks = series.style == Series::Style::dots ||
                         (series.style == Series::Style::marked && series.points.size() <= 50);
  std::string steps, marks;
  for (const Point& p : series.points) {
    steps += fmt::format("{}{:.1f} {:.1f}", steps.empty() ? 'M' : 'L', x.pixel(p.x), y.pixel(p.y));
    if (p.spread > 0) {
      marks += path(fmt::format("M{:.1f} {:.1f}h-3h6h-3V{:.1f}h-3h6", x.pixel(p.x),
                                y.pixel(p.y - p.spread), y.pixel(p.y + p.spread)),
                    stroke_of(series));
    }
    if (!has_marks) continue;
    marks +=
        fmt::format("<circle cx=\"{:.1f}\" cy=\"{:.1f}\" r=\"{}\" fill=\"{}\"/>\n", x.pixel(p.x),
                    y.pixel(p.y), series.style == Series::Style::dots ? 5 : 3, color_of(series));
  }
  return (series.style == Series::Style::dots || steps.empty() ? ""
                                                               : path(steps, stroke_of(series))) +
         marks;
}

/// Returns its markup, and moves `y` below it.
std::string legend(const std::vector<Series>& all, double& y) {
  std::string text;
  double x = kLeft;
  for (const Series& series : all) {
    if (series.name.empty() || series.points.empty()) continue;
    const double width = 44 + kLetter * static_cast<double>(series.name.size());
    if (x > kLeft && x + width > kWidth) {
      x = kLeft;
      y += 18;
    }
    text += path(fmt::format("M{:.1f} {:.1f}h20", x, y - 4), stroke_of(series)) +
            label(x + 26, y, fitted(series.name, kWidth - kLeft - 26), "");
    x += width;
  }
  y += text.empty() ? -10 : 14;
  return text;
}

}  // namespace

std::string Plot::svg() const {
  std::vector<Series> shown = series;
  Axis x{.from = kLeft, .to = kRight, .is_log = is_log_x},
      y{.from = kBottom, .to = kTop, .is_log = is_log_y};
  for (Series& one : shown) {
    for (const Point& p : one.points = thinned(one.points, is_log_x)) {
      x.include(p.x);
      y.include(p.y - p.spread);
      y.include(p.y + p.spread);
    }
  }
  for (const auto& tick : x_ticks) x.include(tick.first);
  const double labels = std::max(static_cast<double>(x_ticks.size()), 2.0);
  x.pad(x_ticks.empty() ? 0.04 : 0.5 / (labels - 1));
  y.pad(0.04);

  std::string body = label(kLeft, 26, title, R"(font-size="15" font-weight="600")");
  for (const auto& [value, text] : x_ticks.empty() ? x.ticks() : x_ticks) {
    body += path(fmt::format("M{:.1f} {}V{}", x.pixel(value), kTop, kBottom), R"(stroke="#eee")");
    body += label(x.pixel(value), kBottom + 18, fitted(text, (kRight - kLeft) / labels),
                  R"(text-anchor="middle")");
  }
  for (const auto& [value, text] : y.ticks()) {
    body += path(fmt::format("M{} {:.1f}H{}", kLeft, y.pixel(value), kRight), R"(stroke="#eee")");
    body += label(kLeft - 8, y.pixel(value) + 4, text, R"(text-anchor="end")");
  }
  body += path(fmt::format("M{} {}V{}H{}", kLeft, kTop, kBottom, kRight), R"(stroke="#999")");
  body += label((kLeft + kRight) / 2, kBottom + 40, x_label, R"(text-anchor="middle")");
  body += label(-(kTop + kBottom) / 2, 16, y_label,
                R"x(text-anchor="middle" transform="rotate(-90)")x");
  for (const bool is_pale : {true, false}) {
    for (const Series& one : shown)
      body += (one.color == Series::kPale) == is_pale ? draw(one, x, y) : "";
  }
  double height = kLegendTop;
  body += legend(shown, height);
  return fmt::format(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{0}\" height=\"{1}\" viewBox=\"0 0 {0} "
      "{1}\" role=\"img\" "
      "font-family=\"system-ui, sans-serif\" font-size=\"12\" fill=\"#222\">\n<title>{2}</title>\n"
      "<rect width=\"{0}\" height=\"{1}\" fill=\"#fff\"/>\n{3}</svg>\n",
      kWidth, height, escaped(title), body);
}

std::string abbreviated(double value) {
  constexpr std::array kSuffixes = {"", "k", "M", "G", "T", "P", "E", "Z"};
  size_t power = 0;
  for (; std::abs(value) >= 1000 && power + 1 < kSuffixes.size(); ++power) value /= 1000;
  return fmt::format("{:.4g}{}", value, kSuffixes[power]);
}

}  // namespace backspool
