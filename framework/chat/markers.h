// A marker is a piece of a template's own text, such as `<tool_call>`, that a model has learnt to
// write. Models are loose with its white space, so matching is too.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace backspool {

/// Within a marker, it stands for a call's id or number.
constexpr char kAnyId = '\x02';

/// Of a text that is still growing.
enum class Found : uint8_t { no, not_yet, yes };

/// Removes the marker from the start of `text` if it is there, with any white space before it.
Found take_marker(std::string_view& text, std::string_view marker);
/// The same for the first of them that is there.
Found take_marker(std::string_view& text, const std::vector<std::string>& markers);

/// The parts of a text that look like `<this>` or `[THIS]`.
std::vector<std::string_view> tags_in(std::string_view text);
/// What a marker is known by: its first tag if it begins with one, and otherwise its first word.
std::string_view head_of(std::string_view marker);
/// How many line ends a text ends with.
int64_t final_line_ends(std::string_view text);

bool is_blank_character(char c);
bool is_name_character(char c);

}  // namespace backspool
