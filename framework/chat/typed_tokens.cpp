#include "framework/chat/typed_tokens.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "framework/chat/messages.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

/// Or the byte there, if it begins no character.
std::string_view character_or_byte(std::string_view text, size_t at) {
  return text.substr(at, std::max<size_t>(character_length(text.substr(at)), 1));
}

/// Its compatibility decomposition, as in NFKC and NFKD: a full-width `<` is the usual one.
std::string decomposed_character(std::string_view character) {
  if (character.size() == 1) return std::string(character);
  std::array<utf8proc_int32_t, 32> codes{};  // Unicode's longest has 18.
  const auto count = utf8proc_decompose_char(
      static_cast<utf8proc_int32_t>(code_point(character)), codes.data(), std::ssize(codes),
      static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT), nullptr);
  // They are encoded in place.
  const auto bytes = utf8proc_reencode(codes.data(), count, utf8proc_option_t{});
  return {reinterpret_cast<const char*>(codes.data()), static_cast<size_t>(bytes)};
}

}  // namespace

TypedTokens::TypedTokens(const Tokenizer& tokenizer, std::string_view turns) {
  for (const ListedToken& listed : tokenizer.added_tokens()) {
    const std::string& text = listed.token.text;
    if (trimmed(text).empty() || character_length(text) == text.size()) continue;
    if (text == kThinkOpen || text == kThinkClose) continue;
    const bool is_mark = text[0] == '<' || text[0] == '[';
    if (listed.is_special || (is_mark && turns.find(text) != std::string_view::npos))
      tokens_.add({text});
  }
}

jinja::Value TypedTokens::as_text(const jinja::Value& value, std::set<std::string>& found) const {
  if (value.is(jinja::Kind::list)) {
    jinja::List items = value.items();
    for (jinja::Value& item : items) item = as_text(item, found);
    return items;
  }
  if (value.is(jinja::Kind::dict)) {
    jinja::Entries entries = value.entries();
    for (auto& [key, item] : entries) {
      key = as_text(key, found);
      item = as_text(item, found);
    }
    return entries;
  }
  if (!value.is(jinja::Kind::string)) return value;
  const std::string_view text = value.string();
  // A tokenizer's normaliser may make a token of its look-alike, so that is searched for too.
  std::string decomposed;
  for (size_t at = 0; at < text.size();) {
    const std::string_view character = character_or_byte(text, at);
    decomposed += decomposed_character(character);
    at += character.size();
  }
  std::string sewn;
  size_t done = 0;
  for (size_t at = 0, place = 0; at < text.size();) {
    const std::string_view character = character_or_byte(text, at);
    const AddedToken* token = tokens_.at_start_of(text.substr(at));
    for (const size_t end = place + decomposed_character(character).size(); place < end; ++place) {
      if (token == nullptr) token = tokens_.at_start_of(std::string_view(decomposed).substr(place));
    }
    at += character.size();
    if (token == nullptr) continue;
    found.insert(token->text);
    sewn.append(text.substr(done, at - done)).append(kSeam);
    done = at;
  }
  return done == 0 ? value : sewn.append(text.substr(done));
}

std::string_view TypedTokens::without_last(std::string_view text,
                                           std::set<std::string>& found) const {
  std::vector<std::string_view> last;
  tokens_.split(text, [&](std::string_view piece, int32_t id) {
    if (id >= 0) {
      last.push_back(piece);
    } else if (!trimmed(piece).empty()) {
      last.clear();
    }
  });
  for (const std::string_view token : last) found.emplace(token);
  return last.empty() ? text : text.substr(0, last[0].data() - text.data());
}

}  // namespace backspool
