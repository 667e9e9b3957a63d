// Counter-based random numbers: each is a pure function of a key and an index. Results therefore
// depend neither on threads, nor on how a batch is split, nor on whether a pass is recomputed.
#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

#include "framework/core/portable.h"

namespace backspool {

/// The `index`th 64 random bits of stream `key` (SplitMix64). Also derives one key from another.
BACKSPOOL_PORTABLE constexpr uint64_t random_bits(uint64_t key, uint64_t index) {
  uint64_t x = key + (index + 1) * 0x9e3779b97f4a7c15ULL;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

/// The key of the stream that is `key`'s from `index` on.
constexpr uint64_t advanced_key(uint64_t key, uint64_t index) {
  return key + index * 0x9e3779b97f4a7c15ULL;
}

/// The key of the stream called `name` under `seed`.
constexpr uint64_t random_key(uint64_t seed, std::string_view name) {
  uint64_t key = random_bits(seed, name.size());
  for (const char c : name) key = random_bits(key, static_cast<unsigned char>(c));
  return key;
}

/// Maps the low 23 of `bits` to a float strictly between 0 and 1.
BACKSPOOL_PORTABLE float unit_float(uint64_t bits) {
  return (static_cast<float>(static_cast<uint32_t>(bits) & 0x7fffffU) + 0.5F) / 8388608.0F;
}

/// A standard normal number (Box-Muller).
BACKSPOOL_PORTABLE float random_normal(uint64_t key, uint64_t index) {
  const uint64_t bits = random_bits(key, index);
  return sqrtf(-2.0F * logf(unit_float(bits))) * cosf(6.2831853F * unit_float(bits >> 32));
}

constexpr float kLargestGumbel = 16.7F;  ///< What the largest `unit_float` gives.

/// A standard Gumbel number. The largest of logit + Gumbel is a draw from softmax(logits).
BACKSPOOL_PORTABLE float random_gumbel(uint64_t key, uint64_t index) {
  return -logf(-logf(unit_float(random_bits(key, index))));
}

/// A dropout mask, which is never stored: forward and backward both derive it from these.
struct Dropout {
  static constexpr uint32_t kStride = 0x9e3779b1U;
  static constexpr uint32_t kMultiplier = 0x85ebca6bU;

  float rate = 0;                  ///< 0 is off, and then `keys` may be null.
  const uint32_t* keys = nullptr;  ///< On the device: one for each sequence of the batch.
  uint32_t site = 0;               ///< Tells apart the places in a model that drop.
  uint32_t first_head = 0;         ///< Where ranks share the heads: the number of this one's first.

  BACKSPOOL_PORTABLE explicit operator bool() const { return rate > 0; }
  /// What the kept elements are multiplied by.
  BACKSPOOL_PORTABLE float scale() const { return 1.0F / (1.0F - rate); }
  BACKSPOOL_PORTABLE uint32_t threshold() const {
    return static_cast<uint32_t>(rate * 4294967296.0F);
  }
  /// The stream of one sequence, or of one of its attention heads.
  BACKSPOOL_PORTABLE uint32_t stream(int64_t sequence, int64_t head = 0) const {
    return static_cast<uint32_t>(
        random_bits((uint64_t{site} << 32) | keys[sequence], first_head + head));
  }
  /// Whether element `index` of a stream is kept. It costs five instructions, because attention
  /// asks once for every score.
  BACKSPOOL_PORTABLE static bool keeps(uint32_t stream, uint32_t index, uint32_t threshold) {
    const uint32_t x = stream + index * kStride;
    return (x ^ (x >> 15)) * kMultiplier >= threshold;
  }
};

}  // namespace backspool
