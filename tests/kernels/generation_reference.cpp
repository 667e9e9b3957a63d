// What the contracts of generation's kernels say, in plain loops.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "tests/kernels/reference.h"

namespace backspool {
namespace {

template <class T>
T record_at(const double* words, int64_t index) {
  constexpr int64_t kWords = sizeof(T) / 4;
  const std::vector<int32_t> bits(words + index * kWords, words + (index + 1) * kWords);
  T record;
  std::memcpy(static_cast<void*>(&record), bits.data(), sizeof(T));
  return record;
}

std::vector<double> altered_scores(std::vector<double> x, const kernel::Draw& d, double* table) {
  std::vector<double> draws(x.size()), in_prompt(x.size());
  for (int32_t i = 0; i < d.adjustments; ++i) {
    const auto adjustment = record_at<kernel::Adjustment>(table + d.adjustments_at, i);
    x[adjustment.token] += adjustment.bias;
    draws[adjustment.token] = adjustment.draws;
    in_prompt[adjustment.token] = adjustment.in_prompt;
  }
  std::fill_n(table + d.adjustments_at, d.adjustments * sizeof(kernel::Adjustment) / 4, NAN);
  for (int32_t i = 0; i < d.recent; ++i) ++draws[std::lround(table[d.recent_at + i])];
  for (size_t c = 0; c < x.size(); ++c) {
    if (draws[c] + in_prompt[c] > 0)
      x[c] *= x[c] > 0 ? 1.0 / d.repetition_penalty : d.repetition_penalty;
    x[c] -= draws[c] * d.frequency_penalty + (draws[c] > 0 ? d.presence_penalty : 0);
  }
  x.resize(d.drawable);
  return x;
}

int64_t winner_among(std::vector<double> x, const kernel::Draw& d) {
  if (d.temperature == 0) return std::ranges::max_element(x) - x.begin();
  for (double& score : x) score /= d.temperature;
  std::vector<double> sorted = x;
  std::ranges::sort(sorted, std::greater());
  const double kth = sorted[d.top_k > 0 ? std::min(d.top_k, d.drawable) - 1 : d.drawable - 1];
  std::erase_if(sorted, [&](double value) { return value < kth; });
  const double total = log_sum_exp(sorted.data(), std::ssize(sorted));
  double least = sorted[0], likelier = 0;
  for (size_t i = 0; i < sorted.size() && (likelier < d.top_p || d.top_p == 1); ++i)
    likelier += std::exp((least = sorted[i]) - total);
  for (size_t c = 0; c < x.size(); ++c) {
    const bool is_kept = x[c] >= least && std::exp(x[c] - sorted[0]) >= d.min_p;
    x[c] = is_kept ? x[c] + random_gumbel(d.key(), c) : -HUGE_VAL;
  }
  return std::ranges::max_element(x) - x.begin();
}

}  // namespace

void run_reference(const kernel::Feed& k, const Arrays& m) {
  for (int64_t i = 0; i < k.count; ++i) {
    const double word = m.at(k.from)[i];
    m.at(k.table)[i] = i < k.ids && word < 0 ? m.at(k.drawn)[std::lround(-1 - word)] : word;
  }
}

void run_reference(const kernel::Sample& k, const Arrays& m) {
  for (int64_t r = 0; r < k.rows; ++r) {
    const auto d = record_at<kernel::Draw>(m.at(k.table) + k.draws_at, r);
    const double* row = m.at(k.logits) + r * k.columns;
    const std::vector<double> logits(row, row + k.classes);
    const double total = log_sum_exp(logits.data(), std::ssize(logits));
    std::vector<double> scores = altered_scores(logits, d, m.at(k.table));
    for (int64_t c = 0; d.mask >= 0 && c < std::ssize(scores); ++c) {
      const int64_t word = std::lround(m.at(k.masks)[d.mask * ((k.classes + 31) / 32) + c / 32]);
      if ((word >> (c % 32) & 1) == 0) scores[c] = -HUGE_VAL;
    }
    std::vector<int64_t> ids(k.classes);
    std::iota(ids.begin(), ids.end(), 0);
    if (std::isnan(total)) {
      ids = {0};
    } else {
      if (d.alternatives > 0)
        std::ranges::stable_sort(ids, std::greater(), [&](int64_t id) { return logits[id]; });
      ids.resize(d.alternatives);
      ids.insert(ids.begin(), d.given >= 0 ? d.given : winner_among(scores, d));
    }
    m.at(k.drawn)[r] = static_cast<double>(ids[0]);
    for (size_t i = 0; i < ids.size(); ++i) {
      m.at(k.ids)[d.results_at + i] = static_cast<double>(ids[i]);
      m.at(k.logprobs)[d.results_at + i] = logits[ids[i]] - total;
    }
  }
  std::fill_n(m.at(k.logits), k.rows * k.columns, NAN);
}

}  // namespace backspool
