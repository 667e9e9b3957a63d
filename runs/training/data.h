// A run's tokenizer and its two splits.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "framework/data/corpus.h"
#include "runs/training/config.h"

namespace backspool {

struct TrainingData {
  TokenStream train, validation;

  std::string fingerprint() const;
};

/// `find_corpus` for files that every rank reads, which rules out pipes.
CorpusFiles find_data(const std::vector<std::string>& names);

/// The first tokens, and the last `fraction` of them.
TrainingData split_tail(const TokenStream& tokens, double fraction);

/// Remembers what it loads, so that a sweep tokenizes its data once.
class DataLoader {
 public:
  /// What the `tokenizer` key names, which this fills in. Null for token files without one.
  std::shared_ptr<const Tokenizer> tokenizer_for(TrainConfig& config);
  TrainingData load(const TrainConfig& config, const Tokenizer* tokenizer, int64_t vocab_size);

 private:
  TokenStream tokens_of(const std::vector<fs::path>& files, const Tokenizer* tokenizer,
                        int64_t vocab_size);

  std::map<std::pair<std::string, std::vector<fs::path>>, std::shared_ptr<const Tokenizer>>
      tokenizers_;
  std::map<std::tuple<std::vector<fs::path>, uint64_t, int64_t>, TokenStream> streams_;
};

}  // namespace backspool
