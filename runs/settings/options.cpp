#include "runs/settings/options.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/io/text.h"
#include "runs/settings/hints.h"

namespace backspool {
namespace {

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

}  // namespace

std::string canonical_key(std::string_view key) { return replaced(key, "-", "_"); }

std::optional<bool> parse_boolean(std::string_view text) {
  const std::string word = lowered(text);
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  return std::nullopt;
}

bool Option::is_flag() const {
  return std::holds_alternative<bool*>(field) || std::ranges::count(choices, "true") > 0;
}

bool Option::takes_any_text() const {
  return is_list() || (std::holds_alternative<std::string*>(field) && choices.empty());
}

std::vector<std::string> Option::values() const {
  return std::visit([](const auto* value) { return shown(*value); }, field);
}

void Option::set(const Setting& setting) {
  if (refuses_empty && std::ranges::all_of(setting.values, &std::string::empty))
    refuse("{}{} is empty; give it a value, or leave it out", setting.place, setting.key);
  std::visit([&](auto* value) { Reader{*this, setting}.read(*value); }, field);
  is_given = true;
}

Option& Options::add(std::string name, Option::Field field, std::string help) {
  return add({std::move(name), field, std::move(help), on_resume_, heading_});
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
  const std::string advice = hint_for_key(canonical_key(key), names);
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

void Options::apply(const Settings& settings) {
  for (const Setting& setting : settings) {
    if (!is_ignored(setting.key)) {
      const_cast<Option&>(at(setting.key, setting.place)).set(setting);
    } else {
      note_once(fmt::format("note: {} means nothing here, and is ignored", setting.key));
    }
  }
}

}  // namespace backspool
