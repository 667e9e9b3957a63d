#include "framework/data/learnt_tokenizer.h"

#include <algorithm>

#include "framework/core/reporting.h"
#include "framework/data/documents.h"
#include "framework/io/text.h"
#include "framework/tokenizer/bpe_learner.h"

namespace backspool {
namespace {

void check_learnable(const DataFile& file) {
  const std::string name = file.path;
  if (file.holds_tokens())
    refuse("{} holds tokens, and the bpe tokenizer learns from text; remove the key", name);
  if (fs::is_fifo(file.path))
    refuse("{} is a pipe, and the bpe tokenizer reads its text twice; save it to a file", name);
}

size_t bytes_to_learn(const TrainingText& text, const DataRules& rules) {
  if (text.held_out == 0) return SIZE_MAX;
  size_t total = 0;
  for (const DataFile& file : text.files) {
    for_each_piece(file, rules, false, [&](const DocumentPiece& piece) {
      total += piece.text.size();
      check_stop();
    });
  }
  return static_cast<size_t>(static_cast<double>(total) * (1 - text.held_out));
}

}  // namespace

std::shared_ptr<const Tokenizer> learn_bpe(const std::vector<TrainingText>& texts,
                                           const DataRules& rules,
                                           std::optional<int64_t> vocab_size) {
  if (!vocab_size) refuse("the bpe tokenizer needs vocab_size; set it, to 8192 for example");
  if (*vocab_size < BpeLearner::kFewestTokens) {
    refuse("vocab_size is {}, but the bpe tokenizer needs {} for the bytes and EOS; raise it",
           *vocab_size, BpeLearner::kFewestTokens);
  }
  for (const TrainingText& text : texts) std::ranges::for_each(text.files, check_learnable);

  const Stopwatch watch;
  BpeLearner learner;
  int64_t total = 0;
  {
    Progress progress("counting words", "MiB", 0);
    for (const TrainingText& text : texts) {
      size_t left = bytes_to_learn(text, rules);
      const auto take = [&](const DocumentPiece& piece) {
        std::string_view part = piece.text;
        if (part.size() > left) part = part.substr(0, valid_length(part.substr(0, left)));
        left -= std::min(left, piece.text.size());
        learner.add(part);
        if (piece.is_last) learner.end_document();
        progress.update((total += std::ssize(part)) >> 20);
      };
      for (const DataFile& file : text.files) {
        if (left > 0) for_each_piece(file, rules, false, take);
      }
    }
  }
  if (total == 0) refuse("the data has no text for the bpe tokenizer to learn from");
  std::shared_ptr<const Tokenizer> tokenizer = learner.learn(*vocab_size);
  note("learnt a tokenizer of {} tokens from {} of text in {:.2f} s",
       format_count(tokenizer->size()), format_bytes(total), watch.seconds());
  if (tokenizer->size() < *vocab_size) {
    note("note: each word of the text is one token already, so vocab_size could be {}",
         tokenizer->size());
  }
  return tokenizer;
}

}  // namespace backspool
