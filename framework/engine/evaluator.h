// How likely a model finds given tokens.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "framework/data/tokens.h"
#include "framework/nn/language_model.h"

namespace backspool {

/// The last `scored` of `ids` are predicted, each from all before it.
struct Passage {
  std::vector<int32_t> ids;
  int64_t scored = 0;
  std::vector<bool> counts;  ///< If not empty: for each of `ids`, false to leave it unscored.
};

struct PassageScore {
  double loss = 0;        ///< Summed over the scored tokens.
  bool is_greedy = true;  ///< Whether each was the likeliest.
};

/// How far a model's predictions are from another's, summed over the tokens that were scored.
struct Divergence {
  const LanguageModel& reference;
  double kl = 0;                   ///< In nats, with the reference's probabilities as the weights.
  int64_t agreed = 0, tokens = 0;  ///< At the first, both found the same token likeliest.
};

/// Passages of like length are batched. One that is too long for `context` inputs loses its start.
/// Unless `bos` is -1, it takes the place of each passage's first input, or already follows it.
/// A `divergence` is added to. It compares the ids that both models have.
std::vector<PassageScore> score_passages(const LanguageModel& model,
                                         std::span<const Passage> passages, int64_t context,
                                         int32_t bos = -1, Divergence* divergence = nullptr);

/// The mean loss of every token after the first, each predicted once, in windows of `context`
/// inputs that start `stride` apart.
double mean_loss(const LanguageModel& model, const TokenStream& tokens, int64_t context,
                 int64_t stride, int32_t bos = -1, Divergence* divergence = nullptr);

}  // namespace backspool
