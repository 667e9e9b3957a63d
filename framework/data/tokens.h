// Long runs of token ids, in memory or in files.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "framework/data/token_digest.h"
#include "framework/io/files.h"

namespace backspool {

class TokenFile;

/// The tokens of any number of sources, end to end. Copies share the sources.
class TokenStream {
 public:
  /// Appends a copy of `ids`, in the narrowest type that holds them.
  void append(std::span<const int32_t> ids);
  void append(const TokenStream& other);
  void append_file(std::shared_ptr<const TokenFile> file);

  int64_t size() const { return size_; }
  TokenStream slice(int64_t first, int64_t count) const;
  void read(int64_t first, std::span<int32_t> to) const;
  /// Of the length and of up to a million tokens, evenly spread.
  uint64_t fingerprint() const;
  /// Of every token.
  uint64_t digest() const;

 private:
  struct Part {
    std::shared_ptr<const TokenFile> file;
    std::shared_ptr<const std::string> bytes;  ///< If there is no file,
    int width = 0;                             ///< with this many for each token.
    int64_t skipped = 0;                       ///< Tokens of the source before this part.
    int64_t start = 0, count = 0;              ///< Within the stream.
    std::optional<TokenDigest> digest;
  };

  void append_part(Part part);

  std::vector<Part> parts_;
  int64_t size_ = 0;
};

}  // namespace backspool
