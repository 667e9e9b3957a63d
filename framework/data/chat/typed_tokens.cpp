#include "framework/data/chat/typed_tokens.h"

#include "framework/data/chat/messages.h"
#include "framework/data/text.h"

namespace backspool {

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
  std::string sewn;
  size_t done = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const AddedToken* token = tokens_.at_start_of(text.substr(at));
    if (token == nullptr) continue;
    found.insert(token->text);
    const size_t seam = at + character_length(token->text);
    sewn.append(text.substr(done, seam - done)).append(kSeam);
    done = seam;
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
