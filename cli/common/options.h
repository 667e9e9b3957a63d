// One table of named options serves command lines, config files, help, and resolved configs.
#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace backspool::cli {

/// A key and its value as the user wrote them.
struct Setting {
  std::string key;
  std::vector<std::string> values;  ///< None for an empty value.
  std::string place;                ///< "file:line: ", or empty on the command line.
};
using Settings = std::vector<Setting>;

/// With `_` in place of `-`.
std::string canonical_key(std::string_view key);
/// true, yes, on, 1 and their opposites, in any letter case.
std::optional<bool> parse_boolean(std::string_view text);
/// "; did you mean X?", or nothing if no name is near.
std::string suggestion(std::string_view word, const std::vector<std::string>& names);

/// Sets a variable, which must outlive it.
struct Option {
  using Field = std::variant<bool*, int64_t*, double*, std::string*, std::vector<std::string>*,
                             std::optional<int64_t>*, std::optional<double>*>;

  std::string name;
  Field field;
  std::string help;
  int group = 0;
  std::vector<std::string> aliases, choices;
  double least = -std::numeric_limits<double>::infinity(), most = -least;
  bool excludes_least = false, excludes_most = false;
  bool is_given = false;

  Option& alias(std::string other) { return aliases.push_back(std::move(other)), *this; }
  Option& one_of(std::vector<std::string> words) { return choices = std::move(words), *this; }
  Option& between(double low, double high) { return least = low, most = high, *this; }
  Option& at_least(double low) { return least = low, *this; }
  Option& above(double low) { return least = low, excludes_least = true, *this; }
  Option& below(double high) { return most = high, excludes_most = true, *this; }

  /// Whether its name alone means true.
  bool is_flag() const;
  /// Whether it is neither a number, nor a truth, nor one of a few words.
  bool takes_any_text() const;
  /// The current value as text that reads back the same; none if it is unset.
  std::vector<std::string> values() const;
  void set(const Setting& setting);
};

struct CommandLine {
  Settings settings;
  std::vector<std::string> operands;
};

class Options {
 public:
  Option& add(std::string name, Option::Field field, std::string help);
  /// Options added from now on belong to this group.
  void begin_group(int group) { group_ = group; }
  /// Accepts a key, with a note that it means nothing here. A last `*` stands for any ending.
  void ignore(std::string key) { ignored_.push_back(std::move(key)); }

  /// Splits arguments without applying them. A list that is named twice gets both values.
  CommandLine read(const std::vector<std::string>& arguments) const;
  /// Later settings override earlier ones. Refuses an unknown key or a bad value.
  void apply(const Settings& settings);

  const std::deque<Option>& all() const { return options_; }
  /// Null for an unknown key.
  const Option* find(std::string_view key) const;
  /// Refuses an unknown key.
  const Option& at(std::string_view key, std::string_view place = "") const;
  bool is_given(std::string_view key) const { return at(key).is_given; }
  std::string help() const;

 private:
  bool is_ignored(std::string_view key) const;

  std::deque<Option> options_;
  std::vector<std::string> ignored_;
  int group_ = 0;
};

}  // namespace backspool::cli
