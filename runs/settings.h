// Every verb takes its options as the command of the same name does, so one table defines them:
//
//     train({{"dataset", "input.txt"}, {"n_layer", 4}, {"learning_rate", 1e-3}});
//
// An unknown key or a bad value throws an InputError that names it.
#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace backspool {

/// A key and its value as the user wrote them.
struct Setting {
  Setting() = default;
  Setting(std::string name, std::vector<std::string> items = {}, std::string where = "")
      : key(std::move(name)), values(std::move(items)), place(std::move(where)) {}
  template <class T>
  requires std::is_arithmetic_v<T> || std::is_convertible_v<T, std::string> Setting(
      std::string name, const T& value)
      : key(std::move(name)) {
    if constexpr (std::is_arithmetic_v<T>) {
      values = {fmt::format("{}", value)};
    } else {
      values.emplace_back(value);
    }
  }

  std::string key;
  std::vector<std::string> values;  ///< None for an empty value.
  std::string place;                ///< "file:line: ", or empty if it is from no file.
};

/// Later settings override earlier ones.
using Settings = std::vector<Setting>;

}  // namespace backspool
