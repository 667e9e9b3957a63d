// The data of a run that has conversations: examples that are learnt alone, not a stream.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "framework/data/packing.h"
#include "framework/data/tokens.h"
#include "runs/datasets/data_spec.h"

namespace backspool {

/// How many examples each file of these sizes gives to validation. A file that is too small to give
/// one of its own shares a tail with the others of its kind.
std::vector<int64_t> tails_of(const std::vector<int64_t>& sizes, double fraction);

/// Its text on one line, with the tokens that count between marks.
std::string with_marks(const Example& example, const Tokenizer& tokenizer);

/// Examples that fit `block_size`, and that each have a token that counts.
struct ExampleSplit {
  /// A conversation that is too long is cut after its last whole reply.
  void add(const std::shared_ptr<const Example>& example, int64_t length);
  TokenStream tokens(bool only_counted) const;
  /// Null if there are only documents.
  const Example* first_conversation() const;

  Examples examples;
  int64_t conversations = 0, cut = 0, cut_to_nothing = 0, without_reply = 0;
  int64_t length_for_all = 0;  ///< That would keep a reply of those that were cut to nothing.
};

/// An entry of `dataset` as it was read.
struct EntryExamples {
  std::vector<Examples> files;
  std::optional<Examples> validation;  ///< Its own. Without that, each file gives its tail.
};

struct ConversationData {
  /// `held_out` replaces every entry's validation.
  ConversationData(const DataSpec& spec, const std::vector<EntryExamples>& entries,
                   const Examples* held_out);

  /// Says how many conversations were cut or left out.
  std::string losses() const;
  /// Says what else was done to them.
  std::vector<std::string> notes() const;
  /// Those, a line on each split, and the first example with its counted tokens marked.
  std::vector<std::string> summary(const Tokenizer& tokenizer) const;
  /// Refuses a split or a weighted entry that has nothing to learn from, and a new run in which
  /// many conversations keep no whole reply.
  void check(const DataSpec& spec) const;

  /// Of every example before it was cut, and of where the entries and the files that give a tail
  /// meet.
  uint64_t digest = 0;
  bool has_begun = false;                  ///< The run has, so its `block_size` is fixed.
  std::map<std::string, int64_t> remarks;  ///< The examples', with how often each is made.
  ExampleSplit train, validation;
  std::shared_ptr<const PackedExamples> train_rows, validation_rows;
  std::vector<std::shared_ptr<const PackedExamples>> entry_rows;  ///< With `dataset_weights`.
};

}  // namespace backspool
