// Regular expressions as users write them, in JavaScript's syntax, as rules of a grammar.
#pragma once

#include <optional>
#include <span>

#include "framework/grammar/ebnf.h"

namespace backspool {

/// How a string is written.
struct StringSpelling {
  bool is_json = false;  ///< Then it is in quotes, with escapes.
  char forbidden = 0;    ///< Otherwise, a character that would end it; 0 if none would.
};

struct StringRule {
  static constexpr int64_t kUnbounded = 1 << 30;

  std::optional<std::string> pattern;
  bool searches = false;  ///< Whether the pattern may match anywhere, as a schema's does.
  int64_t shortest = 0, longest = kUnbounded;  ///< In characters.
};

/// Refuses, by name, what no grammar can enforce, such as a lookahead. Nothing if no string fits.
std::optional<std::string> string_expression(Ebnf& grammar, const StringRule& rule,
                                             StringSpelling spelling);

/// A JSON string that is none of these.
std::string other_key_expression(Ebnf& grammar, std::span<const std::string> taken);

}  // namespace backspool
