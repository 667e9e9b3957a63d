// Stochastic rounding to bfloat16.
//
// bfloat16 has 8 significant bits, so rounding to nearest drops any change of less than about 1/500
// of a number, however often it comes. Here a number goes to one of its two neighbours, and to each
// with a chance that grows as it is nearer. So small changes add up to the right amount on average.
//
// The chance comes from a counter, which makes it the same on every device, in any order of work.
#pragma once

#include <bit>
#include <cstdint>

#include "framework/core/portable.h"

namespace backspool {

/// `value` plus the low 16 bits of `noise`, cut off to bfloat16. What it can hold does not change.
BACKSPOOL_PORTABLE float round_stochastically(float value, uint32_t noise) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return std::bit_cast<float>((is_nan ? 0x7fc00000U : bits + (noise & 0xffffU)) & 0xffff0000U);
}

/// The roundings of one weight in one update.
class Rounding {
 public:
  /// This is MurmurHash3's last step. `random_bits` has 64-bit products, which would take longer
  /// than the update's memory traffic.
  BACKSPOOL_PORTABLE explicit Rounding(uint32_t counter) : noise_(counter * 0x9e3779b1U) {
    noise_ = (noise_ ^ (noise_ >> 16)) * 0x85ebca6bU;
    noise_ = (noise_ ^ (noise_ >> 13)) * 0xc2b2ae35U;
    noise_ ^= noise_ >> 16;
  }

  BACKSPOOL_PORTABLE float of_weight(float value) const {
    return round_stochastically(value, noise_ >> 16);
  }
  BACKSPOOL_PORTABLE float of_state(float value) const {
    return round_stochastically(value, noise_);
  }

 private:
  uint32_t noise_;
};

/// sum + term, for element `index` of a gradient. Their own bits are the key, so each batch has new
/// noise even where a graph replays the same arguments. The term's alone would not do: one that
/// recurs would be rounded the same way each time.
BACKSPOOL_PORTABLE float add_stochastically(float sum, float term, int64_t index) {
  const uint32_t key =
      std::bit_cast<uint32_t>(term) + (std::bit_cast<uint32_t>(sum) >> 16) * 0x9e3779b1U;
  return Rounding(key + static_cast<uint32_t>(index)).of_state(sum + term);
}

}  // namespace backspool
