#include "framework/backends/cpu/sampling.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>

#include "framework/backends/cpu/scratch.h"

namespace backspool::cpu {
namespace {

/// The least score whose betters hold less than `share` of the probability. Halving the range
/// around a median finds it in linear time, with no sort.
float nucleus_floor(std::span<float> scores, float top, const Sampling& sampling) {
  const auto mass_of = [&](std::span<const float> part) {
    double mass = 0;
    for (const float score : part) mass += std::exp((score - top) / sampling.temperature);
    return mass;
  };
  double room = sampling.top_p * mass_of(scores);
  while (scores.size() > 1) {
    const auto half = std::ssize(scores) / 2;
    std::nth_element(scores.begin(), scores.begin() + half, scores.end(), std::greater());
    const double better = mass_of(scores.first(half));
    if (better < room) {
      room -= better;
      scores = scores.subspan(half);
    } else {
      scores = scores.first(half);
    }
  }
  return scores[0];
}

/// Copies the scores that could be among the `top_k` largest: those no less than the kth largest
/// of the maxima of short runs.
std::span<float> contenders(std::span<const float> scores, int64_t top_k, float* to) {
  constexpr int64_t kShortRun = 32;
  const int64_t runs = std::ssize(scores) / kShortRun;
  float least = -HUGE_VALF;
  if (top_k > 0 && top_k < runs) {
    for (int64_t i = 0; i < runs; ++i)
      to[i] = std::ranges::max(scores.subspan(i * kShortRun, kShortRun));
    std::nth_element(to, to + top_k - 1, to + runs, std::greater());
    least = to[top_k - 1];
  }
  return {to, std::copy_if(scores.begin(), scores.end(), to, [&](float s) { return s >= least; })};
}

/// The least score that top-k and top-p keep. It reorders `scores`.
float score_floor(std::span<float> scores, float top, const Sampling& sampling) {
  float floor = -HUGE_VALF;
  if (sampling.top_k > 0 && sampling.top_k <= std::ssize(scores)) {
    const auto kth = scores.begin() + sampling.top_k - 1;
    std::nth_element(scores.begin(), kth, scores.end(), std::greater());
    floor = *kth;
    const auto end = std::partition(kth + 1, scores.end(), [&](float s) { return s == floor; });
    scores = {scores.begin(), end};
  }
  return sampling.top_p < 1 ? nucleus_floor(scores, top, sampling) : floor;
}

}  // namespace

int32_t draw_token(const kernel::Sample& k, int64_t row) {
  const Sampling& sampling = k.sampling;
  const auto [scores, reordered] = thread_floats(k.classes, k.classes);
  for (int64_t i = 0; i < k.classes; ++i) {
    const float logit = k.logits[row * k.columns + i];
    const bool is_seen = k.seen != nullptr && k.seen[row * k.classes + i] != 0;
    const bool is_out = std::isnan(logit) || (k.banned != nullptr && k.banned[i] != 0);
    scores[i] = is_out ? -HUGE_VALF : logit - (is_seen ? sampling.presence_penalty : 0);
  }
  int64_t winner = std::max_element(scores, scores + k.classes) - scores;
  if (sampling.temperature == 0) return static_cast<int32_t>(winner);

  const float top = scores[winner];
  const float floor = score_floor(
      contenders({scores, scores + k.classes}, sampling.top_k, reordered), top, sampling);
  const uint64_t stream = random_bits(random_bits(sampling.seed, row), k.draws[row]);
  float best = random_gumbel(stream, winner);
  for (int64_t i = 0; i < k.classes; ++i) {
    if (scores[i] < floor) continue;
    const float behind = (scores[i] - top) / sampling.temperature;
    if (behind + kLargestGumbel < best) continue;
    if (const float drawn = behind + random_gumbel(stream, i); drawn > best) {
      best = drawn;
      winner = i;
    }
  }
  return static_cast<int32_t>(winner);
}

}  // namespace backspool::cpu
