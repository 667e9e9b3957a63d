// A run's tokenizer and its two splits.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "framework/data/corpus.h"
#include "framework/data/dataset/learnt_tokenizer.h"
#include "framework/data/dataset/listing.h"
#include "runs/training/config.h"

namespace backspool {

struct TrainingData {
  TokenStream train, validation;
  /// The training tokens of each entry of `dataset`. End to end, they are `train`.
  std::vector<TokenStream> entries;
  std::string summary;        ///< A line that says what was read.
  bool is_lone_text = false;  ///< Each split is from one text file.

  std::string fingerprint() const;
  /// Whether `saved` is this data's fingerprint, or the shorter one of release 0.1.
  bool has_fingerprint(std::string_view saved) const;
};

/// `find_dataset` for files that every rank reads, which rules out pipes.
std::vector<DatasetEntry> find_data(const std::vector<std::string>& names, const DataRules& rules);

/// The entries of `dataset`, and the files of `val_dataset`, which replace the entries' own.
struct RunFiles {
  explicit RunFiles(const TrainConfig& config);
  std::vector<DataFile> all() const;

  std::vector<DatasetEntry> entries;
  std::vector<DataFile> held_out;
};

/// Remembers what it loads, so that a sweep tokenizes its data once.
class DataLoader {
 public:
  /// What the `tokenizer` key names, which this fills in. Null for token files without one.
  std::shared_ptr<const Tokenizer> tokenizer_for(TrainConfig& config);
  TrainingData load(const TrainConfig& config, const Tokenizer* tokenizer, int64_t vocab_size);

 private:
  std::map<std::tuple<std::string, std::vector<DataFile>, DataRules>,
           std::shared_ptr<const Tokenizer>>
      tokenizers_;
  std::map<std::tuple<std::vector<TrainingText>, DataRules, std::optional<int64_t>>,
           std::shared_ptr<const Tokenizer>>
      learnt_;
  std::map<std::tuple<std::vector<DataFile>, DataRules, uint64_t, int64_t>, Corpus> corpora_;
};

}  // namespace backspool
