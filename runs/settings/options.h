// One table of named options serves command lines, config files, the API, help, and resolved
// configs.
#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "runs/settings.h"

namespace backspool {

/// With `_` in place of `-`.
std::string canonical_key(std::string_view key);
/// true, yes, on, 1 and their opposites, in any letter case.
std::optional<bool> parse_boolean(std::string_view text);

/// What a resumed run may do with a key.
enum class OnResume : uint8_t {
  fixed,      ///< It keeps its saved value, and may not change.
  inherited,  ///< It keeps its saved value unless it is set.
  free,       ///< It is set anew each time.
  local,      ///< The same, and it says only where and how the run is carried out.
};

/// Sets a variable, which must outlive it.
struct Option {
  using Field = std::variant<bool*, int64_t*, double*, std::string*, std::vector<std::string>*,
                             std::optional<int64_t>*, std::optional<double>*>;

  std::string name;
  Field field;
  std::string help;
  OnResume on_resume = OnResume::fixed;
  std::string heading;  ///< What help lists it under.
  std::vector<std::string> aliases, choices;
  double least = -std::numeric_limits<double>::infinity(), most = -least;
  bool excludes_least = false, excludes_most = false;
  bool refuses_empty = false, is_given = false;

  Option& alias(std::string other) {
    aliases.push_back(std::move(other));
    return *this;
  }
  Option& one_of(std::vector<std::string> words) {
    choices = std::move(words);
    return *this;
  }
  Option& between(double low, double high) {
    least = low;
    most = high;
    return *this;
  }
  Option& at_least(double low) {
    least = low;
    return *this;
  }
  Option& above(double low) {
    least = low;
    excludes_least = true;
    return *this;
  }
  Option& below(double high) {
    most = high;
    excludes_most = true;
    return *this;
  }
  /// For one whose absence means something else, as an unset shell variable would then do.
  Option& not_empty() {
    refuses_empty = true;
    return *this;
  }

  /// Whether its name alone means true.
  bool is_flag() const;
  bool is_list() const { return std::holds_alternative<std::vector<std::string>*>(field); }
  /// Whether it is neither a number, nor a truth, nor one of a few words.
  bool takes_any_text() const;
  /// The current value as text that reads back the same; none if it is unset.
  std::vector<std::string> values() const;
  void set(const Setting& setting);
};

class Options {
 public:
  Option& add(std::string name, Option::Field field, std::string help);
  Option& add(Option option) { return options_.emplace_back(std::move(option)); }
  /// For the options added from now on.
  void on_resume(OnResume rule) { on_resume_ = rule; }
  /// Accepts a key, with a note that it means nothing here. A last `*` stands for any ending.
  void ignore(std::string key) { ignored_.push_back(std::move(key)); }

  /// Later settings override earlier ones. Refuses an unknown key or a bad value.
  void apply(const Settings& settings);

  const std::deque<Option>& all() const { return options_; }
  /// Null for an unknown key.
  const Option* find(std::string_view key) const;
  /// Refuses an unknown key.
  const Option& at(std::string_view key, std::string_view place = "") const;
  bool is_given(std::string_view key) const { return at(key).is_given; }
  bool is_ignored(std::string_view key) const;

 private:
  friend class Heading;

  std::deque<Option> options_;
  std::vector<std::string> ignored_;
  OnResume on_resume_ = OnResume::fixed;
  std::string heading_ = "Options";
};

/// Options that are added while it is the latest one alive are listed under `title`.
class Heading {
 public:
  Heading(Options& options, std::string title)
      : options_(options), outer_(std::exchange(options.heading_, std::move(title))) {}
  Heading(const Heading&) = delete;
  Heading& operator=(const Heading&) = delete;
  ~Heading() { options_.heading_ = std::move(outer_); }

 private:
  Options& options_;
  std::string outer_;
};

/// A struct that has `add_options`, filled from `settings`.
template <class T>
T options_from(const Settings& settings) {
  T result;
  Options options;
  result.add_options(options);
  options.apply(settings);
  return result;
}

}  // namespace backspool
