// The data of a run that has conversations: examples that are learnt alone, not a stream.
#pragma once

#include <memory>
#include <string>

#include "framework/data/chat/packing.h"
#include "framework/data/tokens.h"
#include "runs/training/config.h"

namespace backspool {

/// Examples that fit `block_size`, and that each have a token that counts.
struct ExampleSplit {
  /// A conversation that is too long loses its end.
  void add(const std::shared_ptr<const Example>& example, int64_t length);
  TokenStream tokens(bool only_counted) const;
  /// Null if there are only documents.
  const Example* first_conversation() const;

  Examples examples;
  int64_t conversations = 0, cut = 0, cut_to_nothing = 0, without_reply = 0;
};

struct ConversationData {
  /// `entries` and `held_out` are as they were read. Without the latter, each entry gives its tail.
  ConversationData(const TrainConfig& config, const std::vector<Examples>& entries,
                   const Examples* held_out);

  /// Says how many conversations were cut or left out.
  std::string losses() const;
  /// That, a line on each split, and the first example with its counted tokens marked.
  std::vector<std::string> summary(const Tokenizer& tokenizer) const;
  /// Refuses a split or a weighted entry that has nothing to learn from.
  void check(const TrainConfig& config) const;

  /// Of every example before it was cut, and of where the entries meet.
  uint64_t digest = 0;
  ExampleSplit train, validation;
  std::shared_ptr<const PackedExamples> train_rows, validation_rows;
  std::vector<std::shared_ptr<const PackedExamples>> entry_rows;  ///< With `dataset_weights`.
};

}  // namespace backspool
