// Users' and models' text, made fit to show.
#pragma once

#include <string>
#include <string_view>

namespace backspool {

/// Valid UTF-8 that XML, HTML and a terminal all take as text. ASCII's control characters, but for
/// tabs and newlines, become their pictures. Other controls and noncharacters become U+FFFD.
std::string legible(std::string_view text);

/// For HTML and SVG, in text or in an attribute.
std::string escaped(std::string_view text);

}  // namespace backspool
