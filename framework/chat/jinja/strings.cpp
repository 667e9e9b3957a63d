#include "framework/chat/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "framework/io/text.h"

namespace backspool::jinja {
namespace {

utf8proc_category_t category_of(char32_t code) {
  return utf8proc_category(static_cast<int32_t>(code));
}

bool is_cased(char32_t code) {
  return category_of(code) >= UTF8PROC_CATEGORY_LU && category_of(code) <= UTF8PROC_CATEGORY_LT;
}

std::string_view last_character(std::string_view text) {
  for (size_t length = 2; length <= std::min<size_t>(4, text.size()); ++length) {
    const std::string_view end = text.substr(text.size() - length);
    if (character_length(end) == length) return end;
  }
  return text.substr(text.size() - 1);
}

std::string lower_case_of(char32_t code, bool ends_word) {
  if (code == U'İ') return "i\u0307";
  if (code == U'Σ' && ends_word) return "ς";
  return to_utf8(utf8proc_tolower(static_cast<int32_t>(code)));
}

/// Such letters as ß and ﬁ become several.
std::string upper_case_of(char32_t code, bool is_title) {
  std::array<int32_t, 4> parts{};
  auto count = utf8proc_decompose_char(static_cast<int32_t>(code), parts.data(), parts.size(),
                                       UTF8PROC_CASEFOLD, nullptr);
  if (count < 2 || category_of(code) == UTF8PROC_CATEGORY_LU) {
    parts[0] = static_cast<int32_t>(code);
    count = 1;
  }
  std::string text = to_utf8(is_title ? utf8proc_totitle(parts[0]) : utf8proc_toupper(parts[0]));
  for (int i = 1; i < count; ++i)
    text += to_utf8(is_title ? parts.at(i) : utf8proc_toupper(parts.at(i)));
  return text;
}

}  // namespace

std::string_view character_at(std::string_view text, size_t at) {
  text.remove_prefix(std::min(at, text.size()));
  const bool is_ascii = text.empty() || (text[0] & 0x80) == 0;
  return text.substr(0, is_ascii ? 1 : std::max<size_t>(1, character_length(text)));
}

char32_t code_of(std::string_view character) {
  if (character.size() > 1) return code_point(character);
  return character.empty() ? 0 : (character[0] & 0x80) == 0 ? character[0] : U'\uFFFD';
}

int64_t count_characters(std::string_view text) {
  spend_on(text);
  int64_t count = 0;
  for (size_t at = 0; at < text.size(); at += character_at(text, at).size()) ++count;
  return count;
}

size_t offset_of(std::string_view text, int64_t character) {
  size_t at = 0;
  for (; at < text.size() && character > 0; --character) at += character_at(text, at).size();
  spend_on(text.substr(0, at));
  return at;
}

size_t find_text(std::string_view text, std::string_view part, size_t from) {
  if (from > text.size() || part.size() > text.size() - from) return std::string_view::npos;
  if (part.empty()) return from;
  const auto* found = static_cast<const char*>(
      memmem(text.data() + from, text.size() - from, part.data(), part.size()));
  const size_t end = found != nullptr ? found - text.data() : text.size();
  spend(1 + static_cast<int64_t>(end - from + part.size()) / 32);
  return found != nullptr ? end : std::string_view::npos;
}

bool is_space(char32_t code) {
  return (code >= '\t' && code <= '\r') || (code >= 0x1c && code <= ' ') || code == 0x85 ||
         (category_of(code) >= UTF8PROC_CATEGORY_ZS && category_of(code) <= UTF8PROC_CATEGORY_ZP);
}

bool is_letter(char32_t code) {
  return category_of(code) >= UTF8PROC_CATEGORY_LU && category_of(code) <= UTF8PROC_CATEGORY_LO;
}

bool is_digit(char32_t code) { return category_of(code) == UTF8PROC_CATEGORY_ND; }

bool is_alphanumeric(char32_t code) {
  return is_letter(code) ||
         (category_of(code) >= UTF8PROC_CATEGORY_ND && category_of(code) <= UTF8PROC_CATEGORY_NO);
}

bool is_printable(char32_t code) {
  return code == ' ' ||
         (category_of(code) != UTF8PROC_CATEGORY_CN && category_of(code) < UTF8PROC_CATEGORY_ZS);
}

bool has_only_case(std::string_view text, bool upper) {
  spend_on(text);
  bool has_one = false;
  for (size_t at = 0; at < text.size(); at += character_at(text, at).size()) {
    const char32_t code = code_of(character_at(text, at));
    if (!is_cased(code)) continue;
    if (category_of(code) != (upper ? UTF8PROC_CATEGORY_LU : UTF8PROC_CATEGORY_LL)) return false;
    has_one = true;
  }
  return has_one;
}

std::string_view strip(std::string_view text, Ends ends,
                       std::optional<std::string_view> characters) {
  const auto goes = [&](std::string_view character) {
    spend(1);
    return characters ? find_text(*characters, character) != std::string_view::npos
                      : is_space(code_of(character));
  };
  while (ends != Ends::right && !text.empty() && goes(character_at(text, 0)))
    text.remove_prefix(character_at(text, 0).size());
  while (ends != Ends::left && !text.empty() && goes(last_character(text)))
    text.remove_suffix(last_character(text).size());
  return text;
}

std::string in_case(std::string_view text, Case wanted) {
  Buffer result;
  bool follows_letter = false;
  for (size_t at = 0; at < text.size();) {
    const std::string_view character = character_at(text, at);
    const char32_t code = code_of(character);
    const bool rises = wanted == Case::upper || (wanted == Case::capitalized && at == 0) ||
                       (wanted == Case::title && !follows_letter);
    at += character.size();
    const bool ends_word = follows_letter && !is_cased(code_of(character_at(text, at)));
    result << (code == U'\uFFFD' ? std::string(character)
               : rises           ? upper_case_of(code, wanted != Case::upper)
                                 : lower_case_of(code, ends_word));
    follows_letter = is_cased(code);
  }
  return result.take();
}

List split(std::string_view text, std::optional<std::string_view> separator, int64_t most) {
  List parts;
  for (; std::ssize(parts) != most;) {
    size_t end = 0;
    if (separator) {
      end = find_text(text, *separator);
    } else {
      text = strip(text, Ends::left);
      while (end < text.size() && !is_space(code_of(character_at(text, end))))
        end += character_at(text, end).size();
      spend_on(text.substr(0, end));
    }
    if (end >= text.size()) break;
    parts.emplace_back(text.substr(0, end));
    text.remove_prefix(end + separator.value_or("").size());
  }
  if (!separator) text = strip(text, Ends::left);
  if (separator || !text.empty()) parts.emplace_back(text);
  return parts;
}

List split_lines(std::string_view text, bool keeps_ends) {
  constexpr std::u32string_view kEnds = U"\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029";
  spend_on(text);
  List lines;
  size_t start = 0;
  for (size_t at = 0, next = 0; at < text.size(); at = next) {
    const std::string_view character = character_at(text, at);
    next = at + (text.substr(at, 2) == "\r\n" ? 2 : character.size());
    if (kEnds.find(code_of(character)) == std::u32string_view::npos) continue;
    lines.emplace_back(text.substr(start, (keeps_ends ? next : at) - start));
    start = next;
  }
  if (start < text.size()) lines.emplace_back(text.substr(start));
  return lines;
}

std::string replace(std::string_view text, std::string_view from, std::string_view to,
                    int64_t most) {
  Buffer result;
  for (size_t at = 0; most != 0 && (at = find_text(text, from)) != std::string_view::npos;) {
    most -= most > 0 ? 1 : 0;
    result << text.substr(0, at) << to;
    text.remove_prefix(at + from.size());
    if (!from.empty()) continue;
    if (text.empty()) break;
    result << character_at(text, 0);  // Nothing is found between any two characters.
    text.remove_prefix(character_at(text, 0).size());
  }
  return (result << text).take();
}

std::string repeat(std::string_view text, int64_t times) {
  Buffer result;
  for (int64_t i = 0; i < times && !text.empty(); ++i) result << text;
  return result.take();
}

std::string pad(std::string_view text, int64_t width, char side, std::string_view fill) {
  const int64_t room = std::max<int64_t>(std::max<int64_t>(width, 0) - count_characters(text), 0);
  const int64_t before = side == '<' ? 0 : side == '>' ? room : room / 2 + (room & width & 1);
  return repeat(fill, before).append(text).append(repeat(fill, room - before));
}

std::string escape_html(std::string_view text) {
  std::string result = replace(text, "&", "&amp;");
  for (const auto& [from, to] :
       {std::pair{"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}})
    result = replace(result, from, to);
  return result;
}

}  // namespace backspool::jinja
