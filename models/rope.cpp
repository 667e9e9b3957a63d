// Numbers are rounded to float32 at the same points as in transformers: positions magnify the last
// bit.
#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace backspool {
namespace {

/// Llama 3's blend is linear in the number of turns.
double llama3_frequency(double frequency, const RopeSpec& rope) {
  const double turns =
      static_cast<double>(rope.original_context) * frequency / (2 * std::numbers::pi);
  const double kept =
      std::clamp((turns - rope.slow_turns) / (rope.fast_turns - rope.slow_turns), 0.0, 1.0);
  return frequency * (kept + (1 - kept) / rope.factor);
}

/// YaRN's is linear in the pair's index.
float yarn_frequency(float period, int64_t pair, int64_t head_size, const RopeSpec& rope) {
  const auto size = static_cast<double>(head_size);
  const auto pair_that_makes = [&](double turns) {
    const double its_period =
        static_cast<double>(rope.original_context) / (turns * 2 * std::numbers::pi);
    return size * std::log(its_period) / (2 * std::log(rope.theta));
  };
  double first = pair_that_makes(rope.fast_turns);
  double last = pair_that_makes(rope.slow_turns);
  first = std::max(rope.truncates ? std::floor(first) : first, 0.0);
  last = std::min(rope.truncates ? std::ceil(last) : last, size - 1);
  const auto span = static_cast<float>(first == last ? 0.001 : last - first);
  const float kept =
      1 - std::clamp((static_cast<float>(pair) - static_cast<float>(first)) / span, 0.0F, 1.0F);
  return 1 / (static_cast<float>(rope.factor) * period) * (1 - kept) + 1 / period * kept;
}

float frequency_of(int64_t pair, int64_t head_size, const RopeSpec& rope) {
  const float exponent = static_cast<float>(2 * pair) / static_cast<float>(head_size);
  const float period = std::pow(static_cast<float>(rope.theta), exponent);
  switch (rope.scaling) {
    case RopeSpec::Scaling::none:
      return 1 / period;
    case RopeSpec::Scaling::linear:
      return static_cast<float>(1 / period / rope.factor);
    case RopeSpec::Scaling::llama3:
      return static_cast<float>(llama3_frequency(1 / period, rope));
    case RopeSpec::Scaling::yarn:
      return yarn_frequency(period, pair, head_size, rope);
  }
  __builtin_unreachable();
}

}  // namespace

std::vector<float> rope_frequencies(const RopeSpec& rope, int64_t head_size) {
  std::vector<float> frequencies(head_size / 2);
  const int64_t size = rope.rotated_size > 0 ? rope.rotated_size : head_size;
  const auto turning = static_cast<int64_t>(rope.turning_share * static_cast<double>(size) / 2);
  for (int64_t pair = 0; pair < turning; ++pair) frequencies[pair] = frequency_of(pair, size, rope);
  return frequencies;
}

std::vector<float> rope_lengths(const RopeSpec& rope, int64_t head_size) {
  if (rope.rotated_length == 1) return {};
  std::vector<float> lengths(head_size, 1);
  for (const int64_t half : {int64_t{0}, head_size / 2})
    std::fill_n(&lengths[half], rope.rotated_size / 2, static_cast<float>(rope.rotated_length));
  return lengths;
}

double yarn_attention_factor(double factor, double strength) {
  return factor <= 1 ? 1 : 0.1 * strength * std::log(factor) + 1;
}

}  // namespace backspool
