// Rotary positions (RoPE), and the ways to stretch them over a longer context.
#pragma once

#include <cstdint>
#include <vector>

namespace backspool {

struct RopeSpec {
  enum class Scaling : uint8_t { none, linear, llama3, yarn };

  double theta = 10000;
  Scaling scaling = Scaling::none;
  double factor = 1;  ///< By which the slowest pairs are slowed.
  /// Llama 3 and YaRN slow the pairs that turn less than `slow_turns` times in `original_context`,
  /// keep those that turn more than `fast_turns` times, and blend the ones between.
  double slow_turns = 1, fast_turns = 32;
  int64_t original_context = 0;
  bool truncates = true;        ///< YaRN's blend begins and ends at whole pairs.
  double attention_factor = 1;  ///< YaRN lengthens each query and each key by this.
  double turning_share = 1;  ///< Of the pairs. The rest, which would be the slowest, stand still.
  /// If not 0, only this many elements of a head are rotated, and as a head of that size would be.
  int64_t rotated_size = 0;
  double rotated_length = 1;  ///< In place of `attention_factor`, for those alone.
};

/// The angle per position of each rotated pair in a head.
std::vector<float> rope_frequencies(const RopeSpec& rope, int64_t head_size);

/// What each element of a head is multiplied by. Empty unless there is a `rotated_length`.
std::vector<float> rope_lengths(const RopeSpec& rope, int64_t head_size);

/// YaRN's usual `attention_factor`, which keeps attention as sharp over the longer context.
double yarn_attention_factor(double factor, double strength = 1);

}  // namespace backspool
