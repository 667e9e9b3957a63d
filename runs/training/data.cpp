#include "runs/training/data.h"

#include <algorithm>
#include <cmath>

#include "framework/distributed/world.h"
#include "runs/inference/model_source.h"

namespace backspool {
namespace {

CorpusFiles files_of(const TrainConfig& config) {
  if (config.dataset.empty())
    refuse("dataset is not set; name a text or token file, as in --dataset=input.txt");
  CorpusFiles found = find_data(config.dataset);
  if (config.val_dataset.empty()) return found;
  const CorpusFiles held_out = find_data(config.val_dataset);
  found.validation = held_out.validation.empty() ? held_out.files : held_out.validation;
  return found;
}

}  // namespace

CorpusFiles find_data(const std::vector<std::string>& names) {
  CorpusFiles found = find_corpus(names);
  for (const fs::path& file : found.files) {
    if (placement().size > 1 && !fs::is_regular_file(file))
      refuse("{} is not a file that every rank can read; save it to one", file.string());
  }
  return found;
}

std::string TrainingData::fingerprint() const {
  return fmt::format("{:016x}-{:016x}", train.fingerprint(), validation.fingerprint());
}

TrainingData split_tail(const TokenStream& tokens, double fraction) {
  const auto kept = static_cast<int64_t>(static_cast<double>(tokens.size()) * (1 - fraction));
  return {tokens.slice(0, kept), tokens.slice(kept, tokens.size() - kept)};
}

std::shared_ptr<const Tokenizer> DataLoader::tokenizer_for(TrainConfig& config) {
  std::vector<fs::path> files;
  if (config.tokenizer.empty() || config.tokenizer == "char") {
    const CorpusFiles found = files_of(config);
    files = found.files;
    files.insert(files.end(), found.validation.begin(), found.validation.end());
    if (!found.tokenizer_folder.empty() && fs::exists(found.tokenizer_folder / "tokenizer.json")) {
      config.tokenizer = found.tokenizer_folder;
    } else {
      config.tokenizer = std::ranges::any_of(files, is_token_file) ? "" : "char";
    }
  }
  if (config.tokenizer.empty()) return nullptr;
  auto& known = tokenizers_[{config.tokenizer, files}];
  if (known) return known;
  if (config.tokenizer != "char") return known = find_tokenizer(config.tokenizer);
  const std::set<char32_t> characters = characters_in(files);
  if (characters.empty()) refuse("the dataset {} is empty", config.dataset[0]);
  return known = Tokenizer::of_characters(characters);
}

TokenStream DataLoader::tokens_of(const std::vector<fs::path>& files, const Tokenizer* tokenizer,
                                  int64_t vocab_size) {
  TokenStream& known =
      streams_[{files, tokenizer != nullptr ? tokenizer->fingerprint() : 0, vocab_size}];
  if (known.size() == 0) known = load_corpus(files, tokenizer, vocab_size);
  return known;
}

TrainingData DataLoader::load(const TrainConfig& config, const Tokenizer* tokenizer,
                              int64_t vocab_size) {
  const CorpusFiles found = files_of(config);
  const TokenStream tokens = tokens_of(found.files, tokenizer, vocab_size);
  if (found.validation.empty()) return split_tail(tokens, config.val_fraction);
  return {tokens, tokens_of(found.validation, tokenizer, vocab_size)};
}

}  // namespace backspool
