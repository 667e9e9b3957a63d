#include "framework/chat/markers.h"

#include <algorithm>

#include "framework/io/text.h"

namespace backspool {

bool is_blank_character(char c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; }

bool is_name_character(char c) {
  const auto byte = static_cast<uint8_t>(c);
  return std::isalnum(byte) != 0 || c == '_' || c == '-' || c == '.' || c == '/' || byte >= 0x80;
}

Found take_marker(std::string_view& text, std::string_view marker) {
  constexpr std::string_view kPunctuation = "{}[],:";
  const auto is_among = [](char c, std::string_view set) { return set.find(c) != set.npos; };
  size_t at = 0;
  char last = ' ';
  for (const char c : marker) {
    const bool may_skip = is_blank_character(last) || last == '>' || c == '<' ||
                          is_among(last, kPunctuation) || is_among(c, kPunctuation);
    last = c;
    if (is_blank_character(c)) continue;
    while (may_skip && at < text.size() && is_blank_character(text[at])) ++at;
    while (c == kAnyId && at < text.size() && is_name_character(text[at])) ++at;
    if (at == text.size()) return Found::not_yet;
    if (c != kAnyId && text[at++] != c) return Found::no;
  }
  text.remove_prefix(at);
  return Found::yes;
}

Found take_marker(std::string_view& text, const std::vector<std::string>& markers) {
  for (const std::string& marker : markers) {
    if (const Found found = take_marker(text, marker); found != Found::no) return found;
  }
  return Found::no;
}

std::vector<std::string_view> tags_in(std::string_view text) {
  std::vector<std::string_view> tags;
  for (size_t at = 0; (at = text.find_first_of("<[", at)) != std::string_view::npos; ++at) {
    const bool is_angled = text[at] == '<';
    const size_t end = is_angled ? text.find_first_of("<> \n", at + 1)
                                 : text.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ_/ ", at + 1);
    if (end != std::string_view::npos && end > at + 1 && text[end] == (is_angled ? '>' : ']'))
      tags.push_back(text.substr(at, end + 1 - at));
  }
  return tags;
}

int64_t final_line_ends(std::string_view text) {
  return std::ssize(text.substr(text.find_last_not_of('\n') + 1));
}

std::string_view head_of(std::string_view marker) {
  marker = trimmed(marker);
  const std::vector<std::string_view> tags = tags_in(marker);
  if (!tags.empty() && tags[0].data() == marker.data()) return tags[0];
  return marker.substr(0, marker.find_first_of(std::string(" \n") + kAnyId));
}

}  // namespace backspool
