// The text behind some tokens, by which losses under different tokenizers are compared.
#pragma once

#include <cstdint>

#include "framework/data/tokenizer/tokenizer.h"
#include "framework/data/tokens.h"

namespace backspool {

struct ScoredText {
  ScoredText() = default;
  /// Without a tokenizer, there are no bytes.
  ScoredText(const TokenStream& stream, const Tokenizer* tokenizer);

  /// From a mean loss in nats a token.
  double bits_per_byte(double loss) const;

  int64_t tokens = 0, bytes = 0;
  uint64_t digest = 0;  ///< Equal for the same text, however it was cut into tokens.
};

}  // namespace backspool
