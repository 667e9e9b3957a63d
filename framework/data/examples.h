// Conversations as tokens, of which only some count in the loss.
#pragma once

#include <ctime>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "framework/core/range.h"
#include "framework/data/documents.h"
#include "framework/tokenizer/tokenizer.h"

namespace backspool {

/// A sequence that is learnt alone. Its first token is never predicted, so it never counts.
struct Example {
  std::vector<int32_t> ids;
  std::vector<bool> counts;  ///< For each token.
  bool is_document = false;
  /// Of the tokens and of which count. It does not depend on the day, even if they do.
  uint64_t digest = 0;
  /// The sizes to which a conversation can be cut, since a reply that counts ends there.
  std::vector<int64_t> reply_ends;
  /// What was done to it that its owner should hear of, once for each time.
  std::vector<std::string> remarks;

  int64_t size() const { return std::ssize(ids); }
  int64_t counted() const;
  Example slice(Range tokens) const;
};

using Examples = std::vector<std::shared_ptr<const Example>>;

/// Each conversation of the files, and each document, all of whose tokens count. It uses all cores.
/// `time` is what a template takes for the present.
Examples read_examples(std::span<const DataFile> files,
                       const std::shared_ptr<const Tokenizer>& tokenizer, const DataRules& rules,
                       int64_t vocab_size, const std::tm& time);

using PieceSink = std::function<void(DocumentPiece)>;
/// The same for the records that `read` gives to its sink, in their order.
Examples encode_examples(const std::function<void(const PieceSink&)>& read,
                         const std::shared_ptr<const Tokenizer>& tokenizer, const DataRules& rules,
                         int64_t vocab_size, const std::tm& time);

}  // namespace backspool
