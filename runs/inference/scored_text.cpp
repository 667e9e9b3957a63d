#include "runs/inference/scored_text.h"

#include <algorithm>
#include <numbers>

namespace backspool {

ScoredText::ScoredText(const TokenStream& stream, const Tokenizer* tokenizer)
    : tokens(stream.size()), digest(tokenizer != nullptr ? 0 : stream.fingerprint()) {
  constexpr int64_t kAtOnce = 1 << 16;
  std::vector<int32_t> ids;
  std::string text;
  for (int64_t first = 0; tokenizer != nullptr && first < tokens; first += kAtOnce) {
    ids.resize(std::min(tokens - first, kAtOnce));
    stream.read(first, ids);
    for (const int32_t id : ids) {
      const bool is_bos = id == tokenizer->bos() && id != tokenizer->eos();
      if (!is_bos) text += tokenizer->bytes_of(id);
    }
    const bool is_last = first + kAtOnce >= tokens;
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
