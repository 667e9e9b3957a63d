// Turns data files into tokens.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "framework/data/format.h"
#include "framework/data/tokens.h"
#include "framework/tokenizer/tokenizer.h"

namespace backspool {

/// What these functions throw when a record is no document. A stream cannot say which tokens count.
class UnexpectedConversation : public InputError {
 public:
  using InputError::InputError;
};

/// Of text and records. Token files do not say what they were made from.
struct TextCount {
  int64_t documents = 0, bytes = 0;
};

struct Corpus {
  TokenStream tokens;
  int64_t documents = 0;
};

/// What goes before each document: BOS, or nothing.
std::vector<int32_t> document_start(const Tokenizer& tokenizer, const DataRules& rules);

/// Streams files of text or records through a tokenizer on all cores, handing over the tokens in
/// order. Each document gets its start and its end, unless its text has them.
TextCount encode_files(std::span<const DataFile> files, const Tokenizer& tokenizer,
                       const DataRules& rules,
                       const std::function<void(std::span<const int32_t>)>& use);

/// `tokenizer` may be null if all files hold tokens.
Corpus load_corpus(std::span<const DataFile> files, const Tokenizer* tokenizer,
                   const DataRules& rules, int64_t vocab_size);

}  // namespace backspool
