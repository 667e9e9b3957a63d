// Numbers as people, models and LaTeX write them.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace backspool {

/// The last number in a text, spelled so that equal numbers are equal texts.
std::optional<std::string> last_number(std::string_view text);

}  // namespace backspool
