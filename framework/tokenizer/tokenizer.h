#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "framework/tokenizer/added_tokens.h"
#include "framework/tokenizer/bpe.h"
#include "framework/tokenizer/side_files.h"
#include "framework/tokenizer/splitter.h"

namespace backspool {

/// A BPE tokenizer as Hugging Face describes it in tokenizer.json. `char` and `byte` are such
/// tokenizers too, without merges. Any number of threads may use one.
class Tokenizer {
 public:
  /// Contents by name. There is always a tokenizer.json.
  using Files = std::map<std::string, std::string>;

  /// From a tokenizer.json or a folder; null for a folder without a tokenizer.
  static std::shared_ptr<const Tokenizer> load(const fs::path& path);
  /// Null if there are no files.
  static std::shared_ptr<const Tokenizer> from(const TokenizerFiles& files);
  static std::shared_ptr<const Tokenizer> of_characters(const std::set<char32_t>& characters);
  static std::shared_ptr<const Tokenizer> of_bytes();
  /// A byte-level BPE over GPT-2's words. `tokens` are bytes, by id, and `eos` comes after them.
  static std::shared_ptr<const Tokenizer> of_merges(
      std::span<const std::string> tokens, std::span<const std::pair<int32_t, int32_t>> merges,
      const std::string& eos);

  /// `description` is the tokenizer.json among `files`.
  Tokenizer(const TokenizerFiles& files, const Json& description, const SideFiles& sides);

  /// With `add_special`, inside the file's template, which often adds BOS. Throws UnknownCharacter.
  std::vector<int32_t> encode(std::string_view text, bool add_special = false) const;
  /// Appends the tokens of a part of a text. See `can_cut`. Any `seam` is removed from the text,
  /// but only once its added tokens have been found.
  void encode_part(std::string_view text, Origin origin, std::vector<int32_t>& ids,
                   std::string_view seam = {}) const;
  /// Whether the text before and after `at`, encoded as parts, gives the same tokens as the whole.
  bool can_cut(std::string_view text, size_t at) const;

  /// A token's bytes, which need not be whole characters; empty for an id that has no token.
  std::string_view bytes_of(int32_t id) const;
  /// The bytes of a whole text, without the space that encoding put before it.
  std::string decode(std::span<const int32_t> ids) const;

  /// One more than the largest id.
  int64_t size() const { return std::ssize(pieces_); }
  /// The id of an added token, or -1.
  int32_t added_token(std::string_view text) const;
  const std::vector<ListedToken>& added_tokens() const { return added_tokens_; }
  int32_t bos() const { return bos_; }  ///< -1 if there is none, like `eos`.
  int32_t eos() const { return eos_; }
  /// What the template puts before a text.
  const std::vector<int32_t>& prefix() const { return prefix_; }
  const ChatSettings& chat_settings() const { return chat_settings_; }
  /// Whether it is `byte`, whose input need not be text.
  bool takes_any_bytes() const { return splitter_.is_byte_level() && !bpe_.has_merges(); }
  /// Whether it is a `char` tokenizer.
  bool is_of_characters() const { return !splitter_.is_byte_level() && !bpe_.has_merges(); }
  /// Equal for tokenizers whose ids mean the same. Never 0.
  uint64_t fingerprint() const;
  /// Whether it is this tokenizer's, with or without the tokens that side files add.
  bool has_fingerprint(uint64_t other) const;

  void save(const fs::path& folder) const;
  const Files& files() const { return files_; }

 private:
  /// Returns the ids of those that are special.
  std::set<int32_t> read_added_tokens(const Json& description, const SideFiles& sides);
  void read_template(const Json& processor);
  void read_decoder(const Json& decoder);
  /// For files that do not name it.
  int32_t guess_eos(const TokenizerFiles& files, const std::set<int32_t>& specials) const;

  Files files_;
  Normalizer normalizer_;
  Splitter splitter_;
  Bpe bpe_;
  AddedTokens raw_tokens_, normalized_tokens_;  ///< Found before and after normalising.
  std::vector<ListedToken> added_tokens_;
  std::map<std::string, int32_t, std::less<>> added_ids_;
  std::vector<std::string> pieces_;
  size_t described_size_ = 0;  ///< How many of them are in tokenizer.json.
  bool strips_space_ = false, has_invented_token_ = false;
  std::vector<int32_t> prefix_, suffix_;
  int32_t bos_ = -1, eos_ = -1;
  ChatSettings chat_settings_;
};

}  // namespace backspool
