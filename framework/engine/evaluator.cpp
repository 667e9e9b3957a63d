#include "framework/engine/evaluator.h"

#include <algorithm>
#include <numeric>

#include "framework/core/error.h"
#include "framework/core/reporting.h"

namespace backspool {
namespace {

int64_t tokens_at_once(const LanguageModel& model) {
  return model.store().device().info().is_gpu ? 16384 : 1024;
}

/// Shorter rows are padded at their end, where causal attention never looks. Only the scored rows
/// reach the head.
std::vector<PassageScore> score_batch(const LanguageModel& model,
                                      std::span<const Passage* const> batch, int64_t length,
                                      int32_t bos) {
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
  const Tensor hidden =
      model.hidden_states(Tensor::from_ints(device, {std::ssize(batch), length}, ids));
  const Shape shape{1, std::ssize(rows)};
  const Tensor chosen = embedding(Tensor::from_ints(device, shape, rows),
                                  hidden.view_rows(0, hidden.rows()), hidden.dtype());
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
                                         int32_t bos) {
  std::vector<const Passage*> order;
  for (const Passage& passage : passages) order.push_back(&passage);
  std::ranges::stable_sort(order, std::greater(), [](const Passage* p) { return p->ids.size(); });
  std::vector<PassageScore> scores(passages.size());
  Progress progress("scoring", "passages", std::ssize(passages));
  for (std::span rest(order); !rest.empty();) {
    const int64_t length = std::min(context, std::ssize(rest[0]->ids) - 1);
    const auto batch =
        rest.first(std::clamp<int64_t>(tokens_at_once(model) / length, 1, std::ssize(rest)));
    const std::vector<PassageScore> part = score_batch(model, batch, length, bos);
    for (size_t i = 0; i < batch.size(); ++i) scores[batch[i] - passages.data()] = part[i];
    rest = rest.subspan(batch.size());
    check_stop();
    progress.update(std::ssize(passages) - std::ssize(rest));
  }
  return scores;
}

double mean_loss(const LanguageModel& model, const TokenStream& tokens, int64_t context,
                 int64_t stride, int32_t bos) {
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
    for (const PassageScore& score : score_passages(model, windows, context, bos))
      total += score.loss;
    progress.update(done);
  }
  return total / static_cast<double>(targets);
}

}  // namespace backspool
