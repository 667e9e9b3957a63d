// Keeps a special token that is typed in a message from becoming that token.
//
// A template joins its own text and the messages' into one. So before it runs, a seam goes into
// each typed token. The tokenizer finds no added token across a seam, and then removes it.
#pragma once

#include <set>
#include <string>

#include "framework/chat/jinja/value.h"
#include "framework/tokenizer/tokenizer.h"

namespace backspool {

/// Two noncharacters, which Unicode sets aside for a program's own use.
constexpr std::string_view kSeam = "\uFDD0\uFDEF";

class TypedTokens {
 public:
  TypedTokens() = default;
  /// The tokenizer's special tokens, and the added tokens in `turns`, which is a rendered chat:
  /// some tokenizers do not call the marks of a turn special. The marks of reasoning are left
  /// alone.
  TypedTokens(const Tokenizer& tokenizer, std::string_view turns);

  /// With a seam in each of those, in every string at any depth. `found` gains their texts.
  jinja::Value as_text(const jinja::Value& value, std::set<std::string>& found) const;
  /// Without those at its end. `found` gains their texts.
  std::string_view without_last(std::string_view text, std::set<std::string>& found) const;

 private:
  AddedTokens tokens_;
};

}  // namespace backspool
