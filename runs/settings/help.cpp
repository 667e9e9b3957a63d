#include "runs/settings/help.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "framework/io/text.h"

namespace backspool {
namespace {

std::string as_flag(const std::string& name) {
  return (name.size() == 1 ? "-" : "--") + replaced(name, "_", "-");
}

std::string help_line(const Option& option, Spelling spelling) {
  std::string names = option.name;
  if (spelling == Spelling::flags) {
    names = as_flag(names);
    for (const std::string& alias : option.aliases) names += ", " + as_flag(alias);
  }
  const std::vector<std::string> values = option.values();
  const bool has_default = !values.empty() && !values[0].empty() && !option.is_flag();
  return fmt::format(
      "  {:<31} {}{}{}\n", names, option.help,
      option.choices.empty() ? "" : fmt::format(": {}", fmt::join(option.choices, ", ")),
      has_default ? " [" + values[0] + "]" : "");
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

}  // namespace backspool
