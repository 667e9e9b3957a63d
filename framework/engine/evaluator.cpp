#include "framework/engine/evaluator.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "framework/core/error.h"
#include "framework/core/reporting.h"

namespace backspool {
namespace {

int64_t tokens_at_once(const LanguageModel& model) {
  return model.store().device().info().is_gpu ? 16384 : 1024;
}

/// The hidden states of the chosen `rows` of a pass.
Tensor states_at(const LanguageModel& model, const Tensor& ids, const Tensor& rows) {
  const Tensor hidden = model.hidden_states(ids);
  return embedding(rows, hidden.view_rows(0, hidden.rows()), hidden.dtype());
}

/// For logits p and q, with P = softmax(p): the sum of P (p - q), less the difference of their
/// log-sum-exps.
double kl_divergence(std::span<const float> p, std::span<const float> q) {
  const double top_p = std::ranges::max(p), top_q = std::ranges::max(q);
  double sum_p = 0, sum_q = 0, gaps = 0;
  for (size_t i = 0; i < p.size(); ++i) {
    const double from = p[i] - top_p, to = q[i] - top_q, weight = std::exp(from);
    sum_p += weight;
    sum_q += std::exp(to);
    gaps += weight * (from - to);
  }
  return gaps / sum_p + std::log(sum_q / sum_p);
}

/// Logits come to the host a few rows at a time.
void compare(const LanguageModel& model, const Tensor& states, const Tensor& reference_states,
             Divergence& sums) {
  const int64_t classes = std::min(model.vocab_size(), sums.reference.vocab_size());
  const int64_t at_once = std::max<int64_t>((1 << 23) / classes, 1);
  for (int64_t first = 0; first < states.rows(); first += at_once) {
    const int64_t rows = std::min(at_once, states.rows() - first);
    const std::vector<float> own = model.logits(states.view_rows(first, rows)).to_floats();
    const std::vector<float> wanted =
        sums.reference.logits(reference_states.view_rows(first, rows)).to_floats();
    std::vector<double> each(rows);
    int64_t agreed = 0;
#pragma omp parallel for reduction(+ : agreed)
    for (int64_t r = 0; r < rows; ++r) {
      const auto p = std::span(wanted).subspan(wanted.size() / rows * r, classes);
      const auto q = std::span(own).subspan(own.size() / rows * r, classes);
      each[r] = kl_divergence(p, q);
      if (std::ranges::max_element(p) - p.begin() == std::ranges::max_element(q) - q.begin())
        ++agreed;
    }
    sums.kl = std::accumulate(each.begin(), each.end(), sums.kl);
    sums.agreed += agreed;
    sums.tokens += rows;
  }
}

/// Shorter rows are padded at their end, where causal attention never looks. Only the scored rows
/// reach the head.
std::vector<PassageScore> score_batch(const LanguageModel& model,
                                      std::span<const Passage* const> batch, int64_t length,
                                      int32_t bos, Divergence* divergence) {
  Device& device = model.store().device();
  std::vector<int32_t> ids(batch.size() * length), rows, targets;
  for (int64_t i = 0; i < std::ssize(batch); ++i) {
    const auto& [tokens, scored, counts] = *batch[i];
    const int64_t inputs = std::min(length, std::ssize(tokens) - 1);
    require(scored > 0 && scored <= inputs, "score_passages: {} inputs cannot predict {} tokens",
            inputs, scored);
    std::copy(tokens.end() - 1 - inputs, tokens.end() - 1, &ids[i * length]);
    if (bos >= 0 && tokens[tokens.size() - inputs] != bos) ids[i * length] = bos;
    for (int64_t left = scored; left > 0; --left) {
      if (!counts.empty() && !counts[tokens.size() - left]) continue;
      targets.push_back(tokens[tokens.size() - left]);
      rows.push_back(static_cast<int32_t>(i * length + inputs - left));
    }
  }
  const Shape shape{1, std::ssize(rows)};
  const Tensor inputs = Tensor::from_ints(device, {std::ssize(batch), length}, ids);
  const Tensor places = Tensor::from_ints(device, shape, rows);
  const Tensor chosen = states_at(model, inputs, places);
  if (divergence != nullptr)
    compare(model, chosen, states_at(divergence->reference, inputs, places), *divergence);
  const TokenScores scores = model.score(chosen, Tensor::from_ints(device, shape, targets));
  const std::vector<float> losses = scores.losses.to_floats();
  const std::vector<int32_t> likeliest = scores.likeliest.to_ints();
  std::vector<PassageScore> result(batch.size());
  for (size_t r = 0; r < rows.size(); ++r) {
    PassageScore& score = result[rows[r] / length];
    score.loss += losses[r];
    score.is_greedy = score.is_greedy && likeliest[r] == targets[r];
  }
  return result;
}

}  // namespace

std::vector<PassageScore> score_passages(const LanguageModel& model,
                                         std::span<const Passage> passages, int64_t context,
                                         int32_t bos, Divergence* divergence) {
  std::vector<const Passage*> order;
  for (const Passage& passage : passages) order.push_back(&passage);
  std::ranges::stable_sort(order, std::greater(), [](const Passage* p) { return p->ids.size(); });
  std::vector<PassageScore> scores(passages.size());
  Progress progress("scoring", "passages", std::ssize(passages));
  for (std::span rest(order); !rest.empty();) {
    const int64_t length = std::min(context, std::ssize(rest[0]->ids) - 1);
    const auto batch =
        rest.first(std::clamp<int64_t>(tokens_at_once(model) / length, 1, std::ssize(rest)));
    const std::vector<PassageScore> part = score_batch(model, batch, length, bos, divergence);
    for (size_t i = 0; i < batch.size(); ++i) scores[batch[i] - passages.data()] = part[i];
    rest = rest.subspan(batch.size());
    check_stop();
    progress.update(std::ssize(passages) - std::ssize(rest));
  }
  return scores;
}

double mean_loss(const LanguageModel& model, const TokenStream& tokens, int64_t context,
                 int64_t stride, int32_t bos, Divergence* divergence) {
  const int64_t targets = tokens.size() - 1;
  Progress progress("scoring", "tokens", targets);
  double total = 0;
  for (int64_t start = 0, done = 0; done < targets;) {
    std::vector<Passage> windows;
    do {
      const int64_t inputs = std::min(context, targets - start);
      windows.push_back({std::vector<int32_t>(inputs + 1), start + inputs - done});
      tokens.read(start, windows.back().ids);
      done = start + inputs;
      start += stride;
    } while (done < targets && (std::ssize(windows) + 1) * context <= tokens_at_once(model));
    for (const PassageScore& score : score_passages(model, windows, context, bos, divergence))
      total += score.loss;
    progress.update(done);
  }
  return total / static_cast<double>(targets);
}

}  // namespace backspool
