// The contracts of a mixture of experts. Each token chooses a few experts, and each choice gets a
// slot: a row of an array that is sorted by expert. Products then work on each expert's run of
// slots. How long those runs are is known only on the device, so one graph serves any routing.
#pragma once

#include <cstdint>

#include "framework/core/dtype.h"

namespace backspool::kernel {

/// Runs of rows, one after another, that each have their own weights. Any may be empty. Rows past
/// the last run are not read, and their results are unspecified. Absent: all rows are one run.
struct Groups {
  const int32_t* offsets = nullptr;  ///< [count + 1], from 0.
  int32_t count = 1;
  int32_t multiple = 1;  ///< Of every offset.

  BACKSPOOL_PORTABLE explicit operator bool() const { return offsets != nullptr; }
};

/// With p = softmax(logits), each token chooses its `used` likeliest experts, and the lowest among
/// equals. A choice's weight is its p, over the chosen ones' sum if `normalizes`, times its scale.
///
/// The choices of held experts then get slots, in the order of the experts and then of the tokens.
/// Each expert's run is padded to a multiple of `multiple`.
struct Route {
  static constexpr int64_t kMostExperts = 1024, kMostUsed = 32;

  In logits;                       ///< [tokens, experts]
  In scales;                       ///< [experts]. Optional.
  int32_t* choices = nullptr;      ///< [tokens, used]: the experts, the likeliest first,
  float* weights = nullptr;        ///< their weights,
  int32_t* slots = nullptr;        ///< and their slots, or -1 for an expert that is not held.
  int32_t* slot_tokens = nullptr;  ///< [capacity()]: each slot's token, or -1.
  int32_t* offsets = nullptr;      ///< [held + 1]
  /// [tokens, 2, experts]: 1 for each chosen expert, and p. Zeros if not `real`. Optional.
  float* loads = nullptr;
  const int32_t* real = nullptr;  ///< [tokens]: 0 for padding. Optional.
  int64_t tokens = 0, experts = 0, used = 0, first_held = 0, held = 0, multiple = 1;
  bool normalizes = false;

  /// The most slots that any routing takes.
  BACKSPOOL_PORTABLE int64_t capacity() const {
    return round_up(tokens * (used < held ? used : held) + held * (multiple - 1), multiple);
  }
  BACKSPOOL_PORTABLE bool is_real(int64_t token) const {
    return real == nullptr || real[token] != 0;
  }
};

/// The gradient of the logits, from those of the held choices' weights.
struct RouteBackward {
  Route route;                      ///< As forward left it.
  const float* dweights = nullptr;  ///< By slot.
  const float* pull = nullptr;      ///< [experts]: a gradient of each real token's p. Optional.
  Out dlogits;
  float* scale_terms = nullptr;  ///< [tokens, experts], which add up to that of `scales`. Optional.
};

/// out[t] = the sum over j of weights[t, j] * x[slots[t, j]], without the slots that are -1.
struct Combine {
  In x;
  const int32_t* slots = nullptr;
  const float* weights = nullptr;  ///< Absent: ones.
  Out out;
  int64_t tokens = 0, used = 0, width = 0;
};

/// For each slot of a token t: dweights[slot] = dout[t] . x[slot], and then x[slot] becomes its
/// weight times dout[t]. Both are zeros for the other slots.
struct CombineBackward {
  Route route;  ///< As forward left it.
  In dout;
  Out x;
  float* dweights = nullptr;
  int64_t width = 0;
};

/// The load-balancing loss of one batch, as in transformers. Over all layers, let N count the
/// tokens, and let C and P add up each expert's loads. The loss is experts * sum(C P) / N^2.
struct Balance {
  const float* loads = nullptr;  ///< [layers, 2, experts]: `Route::loads`, summed over the tokens.
  const float* share = nullptr;  ///< One number, which multiplies all the results.
  float* pull = nullptr;         ///< [experts]: coefficient * the loss's gradient by P.
  /// Adds the loss, and the mean over loaded layers of the busiest expert's load over an even one.
  float* totals = nullptr;
  int64_t layers = 0, experts = 0, used = 0;
  float weight = 1;  ///< It too multiplies all the results.
  float coefficient = 0;

  /// It is so little work that one thread does it.
  BACKSPOOL_PORTABLE void apply() const {
    const auto size = static_cast<float>(experts);
    float choices = 0, peaks = 0, sparse_layers = 0, products = 0;
    for (const float* counts = loads; counts < loads + layers * 2 * experts;
         counts += 2 * experts) {
      float all = 0, most = 0;
      for (int64_t e = 0; e < experts; ++e) {
        all += counts[e];
        most = counts[e] > most ? counts[e] : most;
      }
      choices += all;
      if (all == 0) continue;
      peaks += size * most / all;
      ++sparse_layers;
    }
    const float tokens = choices / static_cast<float>(used), part = weight * *share;
    const float factor = tokens > 0 ? part * size / (tokens * tokens) : 0;
    for (int64_t e = 0; e < experts; ++e) {
      float count = 0, probability = 0;
      for (int64_t layer = 0; layer < layers; ++layer) {
        count += loads[2 * layer * experts + e];
        probability += loads[(2 * layer + 1) * experts + e];
      }
      products += count * probability;
      pull[e] = coefficient * factor * count;
    }
    totals[0] += factor * products;
    if (sparse_layers > 0) totals[1] += part * peaks / sparse_layers;
  }
};

}  // namespace backspool::kernel
