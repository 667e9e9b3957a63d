#include "cli/command_line.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "framework/core/error.h"
#include "framework/data/text.h"

namespace backspool::cli {
namespace {

std::string spelled(const std::string& name) {
  return (name.size() == 1 ? "-" : "--") + replaced(name, "_", "-");
}

}  // namespace

CommandLine split_arguments(const Options& options, const std::vector<std::string>& arguments) {
  CommandLine line;
  for (auto next = arguments.begin(); next != arguments.end();) {
    const std::string& word = *next++;
    if (word == "--") {
      line.operands.insert(line.operands.end(), next, arguments.end());
      break;
    }
    if (word.size() < 2 || word[0] != '-') {
      line.operands.push_back(word);
      continue;
    }
    const size_t dashes = word[1] == '-' ? 2 : 1;
    const bool is_joined = dashes == 1 && word.size() > 2 &&
                           std::isdigit(static_cast<unsigned char>(word[2])) != 0;  // -n4
    const size_t end = is_joined ? 2 : std::min(word.find('='), word.size());
    Setting setting{word.substr(dashes, end - dashes)};
    const Option* option = options.is_ignored(setting.key) ? nullptr : &options.at(setting.key);
    const bool has_next = next != arguments.end();
    if (end < word.size()) {
      setting.values = {word.substr(is_joined ? end : end + 1)};
    } else if (option == nullptr
                   ? !has_next || next->starts_with('-')
                   : option->is_flag() &&
                         !(has_next && (parse_boolean(*next) ||
                                        std::ranges::count(option->choices, lowered(*next)) > 0))) {
      setting.values = {"true"};
    } else if (has_next) {
      setting.values = {*next++};
    } else {
      refuse("{} needs a value", word);
    }
    const auto earlier = std::ranges::find(line.settings, option,
                                           [&](const Setting& s) { return options.find(s.key); });
    if (option != nullptr && option->is_list() && earlier != line.settings.end()) {
      earlier->values.push_back(setting.values[0]);
    } else {
      line.settings.push_back(std::move(setting));
    }
  }
  return line;
}

std::string help_for(const Options& options) {
  std::string text;
  for (const Option& option : options.all()) {
    std::string names = spelled(option.name);
    for (const std::string& alias : option.aliases) names += ", " + spelled(alias);
    const std::vector<std::string> values = option.values();
    const bool has_default = !values.empty() && !values[0].empty() && !option.is_flag();
    text += fmt::format(
        "  {:<31} {}{}{}\n", names, option.help,
        option.choices.empty() ? "" : fmt::format(": {}", fmt::join(option.choices, ", ")),
        has_default ? " [" + values[0] + "]" : "");
  }
  return text;
}

}  // namespace backspool::cli
