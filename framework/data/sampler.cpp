#include "framework/data/sampler.h"

#include <algorithm>
#include <bit>

#include "framework/core/error.h"
#include "framework/core/random.h"

namespace backspool {
namespace {

/// A random permutation of 0 to `count`, with no table: a Feistel network permutes the next power
/// of four, and is applied again until the result is in range.
uint64_t shuffled(uint64_t index, uint64_t count, uint64_t key) {
  const auto bits = (std::bit_width(count) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  do {
    for (uint64_t round = 0; round < 6; ++round) {
      const uint64_t low = index & mask;
      index = low << bits | ((index >> bits ^ random_bits(random_bits(key, round), low)) & mask);
    }
  } while (index >= count);
  return index;
}

}  // namespace

// As many windows as leave room for every offset within one.
Sampler::Sampler(int64_t tokens, int64_t length, uint64_t key)
    : length_(length),
      windows_(std::max<int64_t>(tokens / length - 1, 1)),
      offsets_(tokens - windows_ * length),
      key_(key) {
  require(tokens > length, "Sampler: {} tokens hold no window of {}", tokens, length);
}

int64_t Sampler::start_of(int64_t sequence) const {
  const uint64_t pass = random_bits(key_, sequence / windows_);
  return static_cast<int64_t>(pass % offsets_ +
                              shuffled(sequence % windows_, windows_, pass) * length_);
}

}  // namespace backspool
