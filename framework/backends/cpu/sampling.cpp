#include "framework/backends/cpu/sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <span>

#include "framework/backends/cpu/scratch.h"

namespace backspool::cpu {
namespace {

/// The least score whose betters hold less than `share` of the probability. Halving the range
/// around a median finds it in linear time, with no sort.
float nucleus_floor(std::span<float> scores, float top, const kernel::Draw& sampling) {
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
  float least = std::numeric_limits<float>::lowest();
  if (top_k > 0 && top_k < runs) {
    for (int64_t i = 0; i < runs; ++i)
      to[i] = std::ranges::max(scores.subspan(i * kShortRun, kShortRun));
    std::nth_element(to, to + top_k - 1, to + runs, std::greater());
    least = std::max(least, to[top_k - 1]);
  }
  return {to, std::copy_if(scores.begin(), scores.end(), to, [&](float s) { return s >= least; })};
}

/// The least score that top-k and top-p keep. It reorders `scores`.
float score_floor(std::span<float> scores, float top, const kernel::Draw& sampling) {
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

/// The row's logits after its adjustments, its recent tokens and its mask.
void alter(const kernel::Sample& k, const kernel::Draw& draw, const float* logits, float* scores) {
  const std::span<const int32_t> recent(k.table + draw.recent_at, draw.recent);
  const auto apply = [&](kernel::Adjustment adjustment) {
    adjustment.draws += static_cast<int32_t>(std::ranges::count(recent, adjustment.token));
    scores[adjustment.token] = draw.altered(logits[adjustment.token], adjustment);
  };
  std::copy_n(logits, k.classes, scores);
  for (const int32_t token : recent) apply({.token = token});
  std::for_each_n(k.adjustments_of(draw), draw.adjustments, apply);
  const int32_t* mask = k.mask_of(draw);
  for (int64_t token = 0; mask != nullptr && token < k.classes; ++token) {
    if (!kernel::Sample::allows(mask, token)) scores[token] = -HUGE_VALF;
  }
}

/// At least `random_gumbel`, without its logarithms: -log(-log u) <= -log(1 - u), and the leading
/// ones of u bound that.
float gumbel_ceiling(uint64_t key, int64_t index) {
  const int ones = std::countl_one(static_cast<uint32_t>(random_bits(key, index)) << 9);
  return 0.7F * static_cast<float>(ones + 1);
}

int32_t draw_token(const kernel::Draw& draw, std::span<const float> scores, float* room) {
  int64_t winner = std::ranges::max_element(scores) - scores.begin();
  if (draw.temperature == 0 || scores[winner] == -HUGE_VALF) return static_cast<int32_t>(winner);

  const float top = scores[winner];
  const float floor = std::max(score_floor(contenders(scores, draw.top_k, room), top, draw),
                               top + draw.temperature * std::log(draw.min_p));
  float best = random_gumbel(draw.key(), winner);
  for (int64_t i = 0; i < std::ssize(scores); ++i) {
    if (scores[i] < floor) continue;
    const float behind = (scores[i] - top) / draw.temperature;
    if (behind + kLargestGumbel < best || behind + gumbel_ceiling(draw.key(), i) < best) continue;
    if (const float drawn = behind + random_gumbel(draw.key(), i); drawn > best) {
      best = drawn;
      winner = i;
    }
  }
  return static_cast<int32_t>(winner);
}

}  // namespace

void draw_row(const kernel::Sample& k, int64_t row, float top, float log_total) {
  const kernel::Draw& draw = k.draw(row);
  const float* logits = k.logits + row * k.columns;
  int32_t* ids = k.ids + draw.results_at;
  const bool is_finite = std::isfinite(top + log_total);
  const int32_t alternatives = is_finite ? draw.alternatives : 0;
  // An insertion sort, of the few tokens that beat the last one kept so far.
  for (int32_t token = 0; alternatives > 0 && token < k.classes; ++token) {
    int32_t place = std::min(token, alternatives) + 1;
    for (; place > 1 && logits[token] > logits[ids[place - 1]]; --place) {
      if (place <= alternatives) ids[place] = ids[place - 1];
    }
    if (place <= alternatives) ids[place] = token;
  }
  ids[0] = is_finite ? draw.given : 0;
  if (ids[0] < 0) {
    const auto [scores, room] = thread_floats(k.classes, k.classes);
    alter(k, draw, logits, scores);
    ids[0] = draw_token(draw, {scores, scores + draw.drawable}, room);
  }
  k.drawn[row] = ids[0];
  for (int32_t i = 0; i <= alternatives; ++i)
    k.logprobs[draw.results_at + i] = is_finite ? logits[ids[i]] - top - log_total : NAN;
}

}  // namespace backspool::cpu
