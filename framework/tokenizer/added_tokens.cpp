#include "framework/tokenizer/added_tokens.h"

#include <utf8proc.h>

#include <algorithm>

#include "framework/io/text.h"

namespace backspool {
namespace {

/// These two are empty where there is no valid character.
std::string_view character_after(std::string_view text, size_t at) {
  return text.substr(at, character_length(text.substr(at)));
}

std::string_view character_before(std::string_view text, size_t at) {
  for (size_t length = 1; length <= std::min<size_t>(at, 4); ++length) {
    if (character_after(text, at - length).size() == length)
      return text.substr(at - length, length);
  }
  return {};
}

bool is_space(std::string_view character) {
  if (character.empty()) return false;
  const auto code = static_cast<int32_t>(code_point(character));
  const auto category = utf8proc_category(code);
  return (code >= 9 && code <= 13) || code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool is_in_word(std::string_view character) {
  if (character.empty()) return false;
  const auto category = utf8proc_category(static_cast<int32_t>(code_point(character)));
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC;
}

}  // namespace

void AddedTokens::add(AddedToken token) {
  if (token.text.empty()) return;
  is_first_byte_[static_cast<uint8_t>(token.text[0])] = true;
  std::string text = token.text;
  by_text_.emplace(std::move(text), std::move(token));
}

const AddedToken* AddedTokens::at_start_of(std::string_view text) const {
  if (!is_first_byte_[static_cast<uint8_t>(text[0])]) return nullptr;
  // The last token that sorts before the text either starts it, or limits the length of any that
  // do.
  for (auto after = by_text_.upper_bound(text); after != by_text_.begin();
       after = by_text_.upper_bound(text)) {
    const auto& [nearest, token] = *std::prev(after);
    if (text.starts_with(nearest)) return &token;
    text = {text.begin(), std::ranges::mismatch(text, nearest).in1};
  }
  return nullptr;
}

void AddedTokens::split(std::string_view text,
                        const std::function<void(std::string_view, int32_t)>& use) const {
  size_t done = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const AddedToken* token = at_start_of(text.substr(at));
    if (token == nullptr) continue;
    size_t begin = at, end = at + token->text.size();
    at = end - 1;
    if (token->single_word &&
        (is_in_word(character_before(text, begin)) || is_in_word(character_after(text, end))))
      continue;
    while (token->strips_left && begin > done && is_space(character_before(text, begin))) {
      begin -= character_before(text, begin).size();
    }
    while (token->strips_right && is_space(character_after(text, end)))
      end += character_after(text, end).size();
    if (begin > done) use(text.substr(done, begin - done), -1);
    use(text.substr(begin, end - begin), token->id);
    done = end;
    at = end - 1;
  }
  if (done < text.size()) use(text.substr(done), -1);
}

}  // namespace backspool
