// Values as text, exactly as Python writes them. `to_text` and `to_repr` are in value.h.
#pragma once

#include <optional>
#include <string>

#include "framework/chat/jinja/value.h"

namespace backspool::jinja {

/// The arguments of `json.dumps`.
struct JsonStyle {
  bool only_ascii = false, sorts_keys = false;
  std::optional<std::string> indent;
  std::string comma = ", ", colon = ": ";
};

std::string to_json(const Value& value, const JsonStyle& style = {});

/// `pattern % values`.
std::string format_percent(std::string_view pattern, const Value& values);
/// `pattern.format(...)`.
std::string format_braces(std::string_view pattern, const Arguments& values);

}  // namespace backspool::jinja
