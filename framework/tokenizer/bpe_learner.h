// Learns a byte-level BPE from text that streams past. Only the distinct words are kept.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "framework/tokenizer/tokenizer.h"

namespace backspool {

/// Words are GPT-2's, and are counted on all cores. The result does not depend on their number.
class BpeLearner {
 public:
  static constexpr std::string_view kEndOfText = "<|endoftext|>";
  /// The bytes and EOS.
  static constexpr int64_t kFewestTokens = 257;

  BpeLearner();

  /// More of a document, which may be cut anywhere.
  void add(std::string_view text);
  void end_document();

  /// It has fewer than `size` tokens only if every word has become one. The last is EOS.
  std::shared_ptr<const Tokenizer> learn(int64_t size);

 private:
  /// The words whose hashes pick it.
  struct Shard {
    std::mutex mutex;
    std::unordered_map<std::string, int64_t> counts;
  };

  void end_piece(size_t length);
  void count_parts();
  void count(const std::vector<std::string>& pieces);

  Splitter splitter_;
  std::string document_;  ///< What is in no piece yet.
  /// No word crosses the end of a piece, and a part is as many pieces as a thread takes at a time.
  std::vector<std::vector<std::string>> parts_;
  size_t last_part_bytes_ = 0;
  std::array<Shard, 256> shards_;
};

}  // namespace backspool
