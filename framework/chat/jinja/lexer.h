// Cuts a template into tokens, with white space handled as under Jinja's trim_blocks and
// lstrip_blocks, which transformers sets.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "framework/chat/jinja/value.h"

namespace backspool::jinja {

struct Token {
  /// The tags' own marks are the signs {{ }} {% and %}.
  enum class Type : uint8_t { text, name, literal, sign, end };

  Type type;
  std::string text;
  Value value;  ///< Of a literal.
  int line;
};

/// The last token is the end. `line` follows the work, for the caller's message.
std::vector<Token> tokens_of(std::string_view source, int& line);

}  // namespace backspool::jinja
