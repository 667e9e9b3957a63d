// Byte-pair encoding of single words.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "framework/core/error.h"
#include "framework/io/json.h"

namespace backspool {

/// The text holds a character for which there is no token.
class UnknownCharacter : public InputError {
 public:
  explicit UnknownCharacter(std::string_view text);
  std::string character;
};

/// Byte-level vocabularies spell each byte as a printable character. These go to and from that
/// spelling; a token with other characters stays as it is.
std::string spell_byte(uint8_t byte);
std::string bytes_of_spelling(std::string_view token);

/// The byte that a token such as "<0x0A>" stands for, or -1.
int fallback_byte(std::string_view token);

/// The `model` of a tokenizer.json. Any number of threads may use one.
class Bpe {
 public:
  static constexpr int64_t kMostTokens = 1 << 24;
  /// Reads the id of one of `count` tokens. Every id up to the largest takes memory, so few may be
  /// unused.
  static int32_t id_in(const Json& value, size_t count);

  /// If `is_byte_level`, words are bytes, and otherwise characters.
  Bpe(const Json& model, bool is_byte_level);

  /// Appends a word's tokens, in time n log n.
  void encode(std::string_view word, std::vector<int32_t>& ids) const;

  /// By id, with bytes in place of their spelling. Unused ids are empty.
  const std::vector<std::string>& tokens() const { return tokens_; }
  /// The id of a token in that form, or -1.
  int32_t find(std::string_view token) const;
  bool has_merges() const { return !merges_.empty(); }
  /// Whether merges alone decide a word's tokens, and none joins `marker` to other text before it.
  bool always_breaks_before(std::string_view marker) const;

 private:
  struct Merge {
    int32_t rank, result;
  };
  struct Hash {
    using is_transparent = void;
    size_t operator()(std::string_view text) const { return checksum(text); }
  };

  void add_merge(const Json& merge);
  void append_symbols(std::string_view word, std::vector<int32_t>& ids) const;
  void merge_symbols(std::vector<int32_t>& ids, size_t first) const;

  bool is_byte_level_, ignores_merges_, fuses_unknown_;
  uint32_t serial_;  ///< Tells this model's words from another's in a thread's cache.
  std::vector<std::string> tokens_;
  std::unordered_map<std::string, int32_t, Hash, std::equal_to<>> ids_;
  std::unordered_map<uint64_t, Merge> merges_;
  std::array<int32_t, 256> single_bytes_{}, fallbacks_{};  ///< -1 where there is none.
  int32_t unknown_ = -1;
};

}  // namespace backspool
