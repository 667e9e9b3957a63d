// The bytes of a file that may be compressed.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "framework/io/files.h"

namespace backspool {

/// Reads a file or a pipe from start to end.
class ByteReader {
 public:
  /// With `unpacks`, gzip, zstd, xz and bzip2 are known by their first bytes, and decompressed.
  ByteReader(const fs::path& path, bool unpacks);
  ByteReader(ByteReader&&) noexcept;
  ~ByteReader();

  const fs::path& path() const;
  /// The next bytes, fewer only at the end.
  std::string read(int64_t bytes);
  /// The same, but they stay to be read.
  std::string_view peek(int64_t bytes);

  class Source;
  class Decompressor;

 private:
  friend File open_unpacked(const fs::path& path);
  std::string take(int64_t bytes);

  std::unique_ptr<Source> source_;
  std::unique_ptr<Decompressor> decompressor_;
  std::string peeked_;
  int64_t unpacked_ = 0;
  bool looks_ahead_ = true;
};

/// For formats that are not read in order. A compressed file or a pipe is copied to a temporary
/// one.
File open_unpacked(const fs::path& path);

/// More than `packed` bytes of any real data would become.
int64_t most_unpacked(int64_t packed);
/// Refuses a file whose first `packed` bytes have become more than that.
void check_expansion(const fs::path& path, int64_t packed, int64_t unpacked);

}  // namespace backspool
