#include "runs/evaluation/scored_text.h"

#include <algorithm>
#include <numbers>

namespace backspool {

ScoredText::AddedEnds ScoredText::added_to(const TrainingData& data, const DataRules& rules) {
  if (!data.is_lone_text) return AddedEnds::all;
  return rules.ends_lone_text ? AddedEnds::last : AddedEnds::none;
}

ScoredText::ScoredText(const TokenStream& stream, const Tokenizer* tokenizer, AddedEnds added)
    : tokens(stream.size()), digest(tokenizer != nullptr ? 0 : stream.fingerprint()) {
  constexpr int64_t kAtOnce = 1 << 16;
  std::vector<int32_t> ids;
  std::string text;
  for (int64_t first = 0; tokenizer != nullptr && first < tokens; first += kAtOnce) {
    ids.resize(std::min(tokens - first, kAtOnce));
    stream.read(first, ids);
    const bool is_last = first + kAtOnce >= tokens;
    // A lone text gets no newline.
    if (is_last && added == AddedEnds::last && ids.back() == tokenizer->eos()) ids.pop_back();
    for (const int32_t id : ids) {
      if (id == tokenizer->eos()) {
        text += added == AddedEnds::all ? "\n" : tokenizer->bytes_of(id);
      } else if (id != tokenizer->bos()) {
        text += tokenizer->bytes_of(id);
      }
    }
    while (std::ssize(text) >= (is_last ? 1 : kAtOnce)) {
      const std::string_view block = std::string_view(text).substr(0, kAtOnce);
      digest = checksum(block, digest);
      bytes += std::ssize(block);
      text.erase(0, block.size());
    }
  }
}

double ScoredText::bits_per_byte(double loss) const {
  return loss / std::numbers::ln2 * static_cast<double>(tokens) / static_cast<double>(bytes);
}

}  // namespace backspool
