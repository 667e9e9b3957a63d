// A run's tokenizer and its two splits.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "framework/data/corpus.h"
#include "framework/data/learnt_tokenizer.h"
#include "framework/data/listing.h"
#include "runs/datasets/conversations.h"

namespace backspool {

/// The version of the way in which files became tokens and splits, when a fingerprint was taken.
int rule_of_fingerprint(std::string_view fingerprint);
/// Whether that is the fingerprint of a run whose files are divided by `SplitNames::of_shards`.
bool tells_of_old_splits(std::string_view fingerprint);

/// The time in a saved fingerprint, or else the first rank's local time at `now`.
int64_t time_for_template(std::string_view saved, std::time_t now);

struct TrainingData {
  /// It rises whenever a release reads the same files otherwise. Only the latest rule is kept.
  static constexpr int kRule = 3;

  TokenStream train, validation;
  /// The training tokens of each entry of `dataset`. End to end, they are `train`.
  std::vector<TokenStream> entries;
  std::vector<std::string> summary;  ///< Lines that say what was read.
  bool is_lone_text = false;         ///< Each split is from one text file.
  /// It is divided by `SplitNames::of_shards`. The fingerprint says so, and so every later save.
  bool has_old_splits = false;

  /// Null unless a record is a conversation. The streams are then only for reports: `train` has the
  /// examples' tokens, and `validation` those that count.
  std::shared_ptr<const ConversationData> conversations;
  /// Of pairs or prompts, which are held elsewhere. The streams then have their tokens, for
  /// reports.
  std::optional<uint64_t> records_digest;
  int32_t end_of_turn = -1;  ///< Of their chat template.
  /// What a template that tells the date took for the local time, in seconds. The fingerprint has
  /// it, so that a run resumes on the same tokens on another day.
  std::optional<int64_t> template_time;

  std::string fingerprint() const;
  /// Whether `saved` is this data's fingerprint, or the shorter one of release 0.1.
  bool has_fingerprint(std::string_view saved) const;
  /// Whether `saved` is of an earlier rule, which read such data otherwise. If so, it says so.
  bool excuses_change_from(std::string_view saved) const;
};

/// `find_dataset` for files that every rank reads, which rules out pipes.
std::vector<DatasetEntry> find_data(const std::vector<std::string>& names, const DataRules& rules);

/// The entries of `dataset`, and the files of `val_dataset`, which replace the entries' own.
struct RunFiles {
  explicit RunFiles(const DataSpec& spec);
  std::vector<DataFile> all() const;

  std::vector<DatasetEntry> entries;
  std::vector<DataFile> held_out;
};

/// Remembers what it loads, so that a sweep tokenizes its data once.
class DataLoader {
 public:
  /// Divides all later data by `SplitNames::of_shards`, for a sweep that began so.
  void keep_old_splits() { keeps_old_splits_ = true; }
  /// What the `tokenizer` key names, which this fills in. Null for token files without one.
  std::shared_ptr<const Tokenizer> tokenizer_for(DataSpec& spec);
  /// `saved` is the fingerprint of the run whose data this is, if that has begun.
  TrainingData load(DataSpec spec, const std::shared_ptr<const Tokenizer>& tokenizer,
                    int64_t vocab_size, std::string_view saved = {});

 private:
  TrainingData load_stream(const DataSpec& spec, const RunFiles& found, const Tokenizer* tokenizer,
                           int64_t vocab_size);
  TrainingData load_examples(const DataSpec& spec, const RunFiles& found,
                             const std::shared_ptr<const Tokenizer>& tokenizer, int64_t vocab_size,
                             std::string_view saved);

  std::map<std::tuple<std::string, std::vector<DataFile>, DataRules>,
           std::shared_ptr<const Tokenizer>>
      tokenizers_;
  std::map<std::tuple<std::vector<TrainingText>, DataRules, std::optional<int64_t>>,
           std::shared_ptr<const Tokenizer>>
      learnt_;
  std::map<std::tuple<std::vector<DataFile>, DataRules, uint64_t, int64_t>, Corpus> corpora_;
  std::map<std::tuple<std::vector<DataFile>, DataRules, uint64_t, int64_t, int64_t>, Examples>
      examples_;
  bool keeps_old_splits_ = false;
  std::time_t made_ = std::time(nullptr);
};

}  // namespace backspool
