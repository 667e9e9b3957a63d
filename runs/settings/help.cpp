#include "runs/settings/help.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "framework/io/json_writer.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

std::string as_flag(const std::string& name) {
  return (name.size() == 1 ? "-" : "--") + replaced(name, "_", "-");
}

std::string default_of(const Option& option) {
  const std::vector<std::string> values = option.values();
  return values.empty() ? "" : values[0];
}

std::string help_line(const Option& option, Spelling spelling) {
  std::string names = option.name;
  if (spelling == Spelling::flags) {
    names = as_flag(names);
    for (const std::string& alias : option.aliases) names += ", " + as_flag(alias);
  }
  const std::string value = option.is_flag() ? "" : default_of(option);
  return fmt::format(
      "  {:<31} {}{}{}\n", names, option.help,
      option.choices.empty() ? "" : fmt::format(": {}", fmt::join(option.choices, ", ")),
      value.empty() ? "" : " [" + value + "]");
}

}  // namespace

std::string help_for(const Options& options, Spelling spelling,
                     const std::set<std::string>& left_out) {
  std::vector<std::pair<std::string, std::string>> paragraphs = {{"Options", ""}};
  for (const Option& option : options.all()) {
    if (left_out.contains(option.heading)) continue;
    auto place =
        std::ranges::find_if(paragraphs, [&](const auto& p) { return p.first == option.heading; });
    if (place == paragraphs.end()) place = paragraphs.insert(place, {option.heading, ""});
    place->second += help_line(option, spelling);
  }
  std::string text;
  for (const auto& [heading, lines] : paragraphs) {
    if (!lines.empty()) text += fmt::format("{}{}:\n{}", text.empty() ? "" : "\n", heading, lines);
  }
  return text;
}

std::string help_as_json(const Options& options, const std::set<std::string>& left_out) {
  constexpr std::array kTypes = {"boolean", "integer", "number", "text",
                                 "list",    "integer", "number"};
  static_assert(kTypes.size() == std::variant_size_v<Option::Field>);
  std::string lines;
  for (const Option& option : options.all()) {
    if (left_out.contains(option.heading)) continue;
    lines += json_line({{"name", option.name},
                        {"aliases", option.aliases},
                        {"heading", option.heading},
                        {"type", kTypes[option.field.index()]},
                        {"choices", option.choices},
                        {"default", default_of(option)},
                        {"help", option.help}});
  }
  return lines;
}

}  // namespace backspool
