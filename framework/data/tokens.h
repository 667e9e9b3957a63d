// Long runs of token ids, in memory or in files.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "framework/data/files.h"

namespace backspool {

/// The tokens of any number of sources, end to end. Copies share the sources.
class TokenStream {
 public:
  /// Appends a copy of `ids`, in the narrowest type that holds them.
  void append(std::span<const int32_t> ids);
  void append(const TokenStream& other);
  /// Appends a mapped token file, with llm.c's header or none. Refuses an id from `vocab_size` on,
  /// and a file that names a tokenizer other than the one with this fingerprint; 0 accepts any.
  void append_file(const fs::path& file, int64_t vocab_size, uint64_t fingerprint = 0);

  int64_t size() const { return size_; }
  TokenStream slice(int64_t first, int64_t count) const;
  void read(int64_t first, std::span<int32_t> to) const;
  /// Of the length and of up to a million tokens, evenly spread.
  uint64_t fingerprint() const;

 private:
  struct Part {
    std::shared_ptr<const void> owner;
    const char* data;
    int width;             ///< Bytes for each token.
    int64_t start, count;  ///< Within the stream.
    std::string file;
    int64_t vocab_size = INT32_MAX;
  };

  std::vector<Part> parts_;
  int64_t size_ = 0;
};

/// Writes `<stem>.bin`, then `<stem>_000001.bin` and so on, as llm.c's shards. They get their names
/// only in `finish`.
class TokenFileWriter {
 public:
  static constexpr int64_t kShardTokens = 1 << 30;

  TokenFileWriter(fs::path stem, int64_t vocab_size, uint64_t fingerprint,
                  int64_t shard_tokens = kShardTokens);
  TokenFileWriter(const TokenFileWriter&) = delete;
  TokenFileWriter& operator=(const TokenFileWriter&) = delete;
  ~TokenFileWriter();

  void append(std::span<const int32_t> ids);
  void finish();

 private:
  fs::path name_of_shard(size_t index) const;

  fs::path stem_;
  int64_t width_, shard_tokens_, count_ = 0;
  uint64_t fingerprint_;
  std::vector<File> shards_;
};

}  // namespace backspool
