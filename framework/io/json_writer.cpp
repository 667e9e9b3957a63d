#include "framework/io/json_writer.h"

#include <fmt/ranges.h>

#include <charconv>

#include "framework/io/text.h"

namespace backspool {

double decimal(float value) {
  const std::string text = fmt::to_string(value);
  double wide = 0;
  std::from_chars(text.data(), text.data() + text.size(), wide);
  return wide;
}

std::vector<double> decimals(std::span<const float> values) {
  std::vector<double> all(values.size());
  std::ranges::transform(values, all.begin(), decimal);
  return all;
}

std::string json_text(const JsonValue& value) {
  const std::string lines = value.dump(0, ' ', false, JsonValue::error_handler_t::replace);
  return replaced(replaced(lines, ",\n", ", "), "\n", "");
}

std::string json_file(const JsonValue& object) {
  std::vector<std::string> lines;
  for (const auto& [key, value] : object.get_ref<const JsonValue::object_t&>())
    lines.push_back(json_text(key) + ": " + json_text(value));
  return fmt::format("{{\n  {}\n}}\n", fmt::join(lines, ",\n  "));
}

}  // namespace backspool
