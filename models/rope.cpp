#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace backspool {
namespace {

/// Llama 3 slows the pairs that turn less than `low_freq_factor` times in the original context,
/// keeps those that turn more than `high_freq_factor` times, and blends the ones between.
double stretched(double frequency, const RopeScaling& scaling) {
  if (scaling.kind == RopeScaling::Kind::none) return frequency;
  if (scaling.kind == RopeScaling::Kind::linear) return frequency / scaling.factor;
  const double turns =
      static_cast<double>(scaling.original_context) * frequency / (2 * std::numbers::pi);
  const double kept = std::clamp(
      (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0.0,
      1.0);
  return frequency * (kept + (1 - kept) / scaling.factor);
}

}  // namespace

std::vector<float> rope_frequencies(const DecoderSpec& spec) {
  if (spec.learned_positions) return {};
  std::vector<float> frequencies(spec.attention.head_size / 2);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    // Rounded to float32 at the same points as in transformers: positions magnify the last bit.
    const float exponent = static_cast<float>(i) / static_cast<float>(frequencies.size());
    const float period = std::pow(static_cast<float>(spec.rope_theta), exponent);
    frequencies[i] = static_cast<float>(stretched(1 / period, spec.rope_scaling));
  }
  return frequencies;
}

}  // namespace backspool
