#pragma once

#include <cstdint>
#include <span>

namespace backspool {

/// A polynomial hash of token ids, modulo 2^64. Its base is odd, so one changed id always changes
/// it. Digests of pieces join into that of the whole, so it does not depend on how ids are stored.
struct TokenDigest {
  uint64_t value = 0;
  int64_t count = 0;

  static TokenDigest of(std::span<const int32_t> ids);
  void append(TokenDigest next);
};

}  // namespace backspool
