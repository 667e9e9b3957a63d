// Files of token ids: llm.c's shards, and bare arrays such as nanoGPT's.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "framework/data/format.h"
#include "framework/data/token_digest.h"

namespace backspool {

class Tokenizer;

/// It is read through once, to check its ids and to note a digest of each block. From then on a
/// read gives those same ids or is refused, whatever is done to the file.
class TokenFile {
 public:
  /// Refuses an id from `vocab_size` on, and a file that names a tokenizer other than this one.
  TokenFile(const DataFile& file, int64_t vocab_size, const Tokenizer* tokenizer = nullptr);

  int64_t size() const { return size_; }
  void read(int64_t first, std::span<int32_t> to) const;
  TokenDigest digest(int64_t first, int64_t count) const;

 private:
  void read_header(const File& file, const DataFile& named, const Tokenizer* tokenizer);
  std::vector<int32_t> read_unchecked(const File& file, int64_t first, int64_t count) const;

  fs::path path_;
  std::optional<File> file_;  ///< Opened for each read instead, if descriptors are running out.
  int64_t offset_ = 0, width_ = 2, size_ = 0;
  std::vector<uint64_t> blocks_;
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
