#include "cli/common/options.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>
#include <set>

#include "framework/core/console.h"
#include "framework/core/error.h"
#include "framework/data/text.h"

namespace backspool::cli {
namespace {

std::string lowered(std::string_view text) {
  std::string result(text);
  std::ranges::transform(result, result.begin(), [](unsigned char c) { return std::tolower(c); });
  return result;
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      diagonal = std::exchange(
          row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (c == b[j - 1] ? 0 : 1)}));
    }
  }
  return row.back();
}

template <class T>
std::optional<T> parse_number(std::string_view text) {
  const std::string digits =
      replaced(trimmed(text).substr(trimmed(text).starts_with('+') ? 1 : 0), "_", "");
  T value{};
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error != std::errc() || end != digits.data() + digits.size() || !std::isfinite(value))
    return std::nullopt;
  return value;
}

/// Converts one setting for one option.
struct Reader {
  const Option& option;
  const Setting& setting;

  [[noreturn]] void refuse_value(std::string_view cure) const {
    const std::string shown =
        setting.values.empty() ? "empty" : excerpt(fmt::to_string(fmt::join(setting.values, ",")));
    refuse("{}{} is {}; {}", setting.place, setting.key, shown, cure);
  }

  const std::string& text() const {
    if (setting.values.size() != 1) refuse_value("give it one value");
    return setting.values[0];
  }

  double number() const {
    const std::optional<double> value = parse_number<double>(text());
    if (!value && text().find(',') != std::string::npos)
      refuse_value("write one number, with a point for decimals and no comma");
    if (!value) refuse_value("it must be a number");
    if (option.excludes_least ? *value <= option.least : *value < option.least) {
      refuse_value(fmt::format("it must be {} {}", option.excludes_least ? "more than" : "at least",
                               option.least));
    }
    if (option.excludes_most ? *value >= option.most : *value > option.most) {
      refuse_value(fmt::format("it must be {} {}", option.excludes_most ? "less than" : "at most",
                               option.most));
    }
    return *value;
  }

  void read(double& field) const { field = number(); }
  void read(int64_t& field) const {
    const double value = number();
    const std::optional<int64_t> exact = parse_number<int64_t>(text());
    if (!exact && (value != std::floor(value) || std::abs(value) > 0x1p53))
      refuse_value("it must be a whole number below 2^63");
    field = exact ? *exact : static_cast<int64_t>(value);
  }
  void read(bool& field) const {
    const std::optional<bool> value = parse_boolean(text());
    if (!value) refuse_value("it must be true or false");
    field = *value;
  }
  void read(std::string& field) const {
    if (option.choices.empty()) {
      field = setting.values.empty() ? "" : text();
      return;
    }
    const std::optional<bool> truth = option.is_flag() ? parse_boolean(text()) : std::nullopt;
    field = truth ? fmt::to_string(*truth) : lowered(text());
    if (std::ranges::count(option.choices, field) == 0)
      refuse_value(fmt::format("choose one of {}", fmt::join(option.choices, ", ")));
  }
  void read(std::vector<std::string>& field) const {
    field = setting.values;
    std::erase(field, "");
  }
  template <class T>
  void read(std::optional<T>& field) const {
    field.reset();
    if (!setting.values.empty()) read(field.emplace());
  }
};

std::vector<std::string> shown(const std::vector<std::string>& values) { return values; }
template <class T>
std::vector<std::string> shown(const T& value) {
  return {fmt::to_string(value)};
}
template <class T>
std::vector<std::string> shown(const std::optional<T>& value) {
  return value ? shown(*value) : std::vector<std::string>();
}

bool is_list(const Option& option) {
  return std::holds_alternative<std::vector<std::string>*>(option.field);
}

std::string spelled(const std::string& name) {
  return (name.size() == 1 ? "-" : "--") + replaced(name, "_", "-");
}

}  // namespace

std::string canonical_key(std::string_view key) { return replaced(key, "-", "_"); }

std::optional<bool> parse_boolean(std::string_view text) {
  const std::string word = lowered(text);
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  return std::nullopt;
}

std::string suggestion(std::string_view word, const std::vector<std::string>& names) {
  if (word.size() > 100 || names.empty()) return "";
  const auto distance = [&](const std::string& name) { return edit_distance(lowered(word), name); };
  const std::string& nearest = *std::ranges::min_element(names, {}, distance);
  return 2 * distance(nearest) <= std::max(word.size(), nearest.size())
             ? "; did you mean " + nearest + "?"
             : "";
}

bool Option::is_flag() const {
  return std::holds_alternative<bool*>(field) || std::ranges::count(choices, "true") > 0;
}

bool Option::takes_any_text() const {
  return is_list(*this) || (std::holds_alternative<std::string*>(field) && choices.empty());
}

std::vector<std::string> Option::values() const {
  return std::visit([](const auto* value) { return shown(*value); }, field);
}

void Option::set(const Setting& setting) {
  std::visit([&](auto* value) { Reader{*this, setting}.read(*value); }, field);
  is_given = true;
}

Option& Options::add(std::string name, Option::Field field, std::string help) {
  return options_.emplace_back(Option{std::move(name), field, std::move(help), group_});
}

const Option* Options::find(std::string_view key) const {
  const std::string name = canonical_key(key);
  const auto found = std::ranges::find_if(options_, [&](const Option& o) {
    return o.name == name || std::ranges::count(o.aliases, name) > 0;
  });
  return found != options_.end() ? &*found : nullptr;
}

const Option& Options::at(std::string_view key, std::string_view place) const {
  if (const Option* option = find(key)) return *option;
  std::vector<std::string> names;
  for (const Option& option : options_) names.push_back(option.name);
  const std::string advice = suggestion(canonical_key(key), names);
  refuse("{}unknown key {}{}", place, excerpt(key),
         advice.empty() ? "; --help lists the keys" : advice);
}

bool Options::is_ignored(std::string_view key) const {
  const std::string name = canonical_key(key);
  return std::ranges::any_of(ignored_, [&](std::string_view ignored) {
    return ignored.ends_with('*') ? name.starts_with(ignored.substr(0, ignored.size() - 1))
                                  : name == ignored;
  });
}

CommandLine Options::read(const std::vector<std::string>& arguments) const {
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
    const Option* option = is_ignored(setting.key) ? nullptr : &at(setting.key);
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
    const auto earlier =
        std::ranges::find(line.settings, option, [&](const Setting& s) { return find(s.key); });
    if (option != nullptr && is_list(*option) && earlier != line.settings.end()) {
      earlier->values.push_back(setting.values[0]);
    } else {
      line.settings.push_back(std::move(setting));
    }
  }
  return line;
}

void Options::apply(const Settings& settings) {
  static std::set<std::string> noted;
  for (const Setting& setting : settings) {
    if (!is_ignored(setting.key)) {
      const_cast<Option&>(at(setting.key, setting.place)).set(setting);
    } else if (noted.insert(setting.key).second) {
      note("note: {} means nothing here, and is ignored", setting.key);
    }
  }
}

std::string Options::help() const {
  std::string text;
  for (const Option& option : options_) {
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
