// `tokenizer: bpe`: a tokenizer that is learnt from data files.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "framework/data/format.h"
#include "framework/tokenizer/tokenizer.h"

namespace backspool {

/// Files to learn from, but for this share of their text at the end.
struct TrainingText {
  std::vector<DataFile> files;
  double held_out = 0;

  auto operator<=>(const TrainingText&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// It has fewer than `vocab_size` tokens, with a note, only if the text has no more to merge.
std::shared_ptr<const Tokenizer> learn_bpe(const std::vector<TrainingText>& texts,
                                           const DataRules& rules,
                                           std::optional<int64_t> vocab_size);

}  // namespace backspool
