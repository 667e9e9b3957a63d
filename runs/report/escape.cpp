#include "runs/report/escape.h"

#include "framework/io/text.h"

namespace backspool {
namespace {

char32_t shown_for(char32_t code) {
  if (code < 0x20 && code != '\n' && code != '\t') return U'\u2400' + code;
  if (code == 0x7f) return U'\u2421';
  const bool is_noncharacter = (code & 0xfffe) == 0xfffe || (code >= 0xfdd0 && code <= 0xfdef);
  return is_noncharacter || (code >= 0x80 && code < 0xa0) ? U'\ufffd' : code;
}

}  // namespace

std::string legible(std::string_view text) {
  const std::string valid = repaired(text);
  std::string result;
  for (std::string_view rest = valid; !rest.empty(); rest.remove_prefix(character_length(rest)))
    result += to_utf8(shown_for(code_point(rest.substr(0, character_length(rest)))));
  return result;
}

std::string escaped(std::string_view text) {
  std::string result;
  for (const char c : legible(text)) {
    result += c == '&'    ? "&amp;"
              : c == '<'  ? "&lt;"
              : c == '>'  ? "&gt;"
              : c == '"'  ? "&quot;"
              : c == '\'' ? "&#39;"
                          : std::string(1, c);
  }
  return result;
}

}  // namespace backspool
