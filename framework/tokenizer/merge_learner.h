// The core of learning a byte-pair encoding: from counted words to merges.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace backspool {

struct CountedWord {
  std::string_view bytes;
  int64_t count = 0;
};

struct LearntMerges {
  /// The 256 bytes in GPT-2's order, and then the result of each merge.
  std::vector<std::string> tokens;
  std::vector<std::pair<int32_t, int32_t>> merges;
};

/// Joins the most frequent pair of neighbours, again and again, until there are `size` tokens or
/// each word is one. A tie goes to the lowest ids, so the order of the words changes nothing.
LearntMerges learn_merges(std::span<const CountedWord> words, int64_t size);

}  // namespace backspool
