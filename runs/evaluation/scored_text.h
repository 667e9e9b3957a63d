// The text behind some tokens, by which losses under different tokenizers are compared.
#pragma once

#include <cstdint>

#include "runs/datasets/data.h"

namespace backspool {

struct ScoredText {
  /// Which EOS tokens were put between documents. Each counts as the newline that a tokenizer
  /// without EOS puts there, however it is spelled. The others were typed, and count as their text.
  enum class AddedEnds : uint8_t { all, last, none };
  static AddedEnds added_to(const TrainingData& data, const DataRules& rules);

  /// Without a tokenizer, there are no bytes.
  ScoredText(const TokenStream& stream, const Tokenizer* tokenizer, AddedEnds added);

  /// From a mean loss in nats a token.
  double bits_per_byte(double loss) const;

  int64_t tokens = 0, bytes = 0;
  uint64_t digest = 0;  ///< Equal for the same text, however it was cut into tokens.
};

}  // namespace backspool
