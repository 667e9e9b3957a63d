// The kernels that only generation needs. Each pass is described by one table of 32-bit words,
// which the host writes and `Feed` brings to the device. So one graph serves any sequences.
#pragma once

#include <cstdint>

#include "framework/core/portable.h"

namespace backspool::kernel {

/// The sequences of a pass with a KV cache. Their new tokens lie end to end, in their order.
///
/// Only a copy or `Feed` may write the table or come between two passes, so a kernel may read the
/// table and the cached positions while the kernels before it still run.
struct Sequences {
  struct Entry {
    int32_t first, length;  ///< Of its new tokens.
    int32_t position;       ///< Of the first of them, which is how many the cache holds already.
    int32_t pages_at;  ///< Where the list of its pages begins, in words from the table's start.
  };

  const Entry* table = nullptr;
  int64_t count = 0;
  int64_t singles = 0;  ///< This many come first, and have one new token each.
  int64_t longest = 0;  ///< No sequence has more new tokens,
  int64_t context = 0;  ///< or more in all.

  BACKSPOOL_PORTABLE explicit operator bool() const { return table != nullptr; }
  BACKSPOOL_PORTABLE const int32_t* pages_of(const Entry& entry) const {
    return reinterpret_cast<const int32_t*>(table) + entry.pages_at;
  }
};

/// table[i] = from[i]. The first `ids` words are tokens, and there a negative word w stands for
/// drawn[~w], which the host has not seen yet.
struct Feed {
  const int32_t* from = nullptr;  ///< May be pinned host memory.
  const int32_t* drawn = nullptr;
  int32_t* table = nullptr;
  int64_t count = 0, ids = 0;
};

/// A token's bias, and what its penalties depend on. They alter its logit before a draw.
struct Adjustment {
  int32_t token = 0;
  int32_t draws = 0;      ///< How often it has been drawn.
  int32_t in_prompt = 0;  ///< Not 0 if the prompt has it.
  float bias = 0;
};

/// One row's part in `Sample`. Places are in words from the table's start.
struct Draw {
  static constexpr int kMostRecent = 32;

  uint32_t key_low = 0, key_high = 0;
  // As in `Sampling`.
  float repetition_penalty = 1, frequency_penalty = 0, presence_penalty = 0;
  float temperature = 0, top_p = 1, min_p = 0;
  int32_t top_k = 0;
  int32_t drawable = 1;                         ///< Tokens from this one on are never drawn.
  int32_t given = -1;                           ///< If it is not negative, it is the winner.
  int32_t adjustments_at = 0, adjustments = 0;  ///< Of different tokens. They are left unspecified.
  int32_t recent_at = 0, recent = 0;  ///< Drawn tokens that the adjustments do not count yet.
  int32_t results_at = 0, alternatives = 0;
  int32_t mask = -1;  ///< If it is not negative, only the tokens in this one of the masks may win.

  BACKSPOOL_PORTABLE uint64_t key() const { return uint64_t{key_high} << 32 | key_low; }
  BACKSPOOL_PORTABLE float altered(float logit, const Adjustment& adjustment) const {
    float x = logit + adjustment.bias;
    if (adjustment.draws > 0 || adjustment.in_prompt != 0)
      x = x > 0 ? x / repetition_penalty : x * repetition_penalty;
    const float penalty =
        presence_penalty + frequency_penalty * static_cast<float>(adjustment.draws);
    return adjustment.draws > 0 ? x - penalty : x;
  }
};

/// Draws a token for each row, by the Gumbel-max trick: among those that the row's settings keep,
/// the winner has the largest altered logit / temperature + random_gumbel(key, token).
///
/// The winner goes to drawn[r] and to ids[results_at], and the `alternatives` likeliest tokens
/// follow it there. Beside each, `logprobs` gets the log softmax of the unaltered logits. If that
/// is not a number, the winner is 0 and there are no alternatives. It is also 0 if no token may
/// win.
struct Sample {
  float* logits = nullptr;  ///< [rows, columns], padded from `classes` on. Left unspecified.
  int32_t* table = nullptr;
  int64_t draws_at = 0;  ///< Where the rows' `Draw`s begin.
  int32_t* drawn = nullptr;
  int32_t* ids = nullptr;  ///< May be pinned host memory, like `logprobs`.
  float* logprobs = nullptr;
  int64_t rows = 0, columns = 0, classes = 0;
  const int32_t* masks = nullptr;  ///< Each has a bit for each class, in whole words.

  BACKSPOOL_PORTABLE static int64_t mask_words(int64_t classes) { return (classes + 31) / 32; }
  BACKSPOOL_PORTABLE static bool allows(const int32_t* mask, int64_t token) {
    return mask == nullptr || (mask[token >> 5] >> (token & 31) & 1) != 0;
  }
  BACKSPOOL_PORTABLE const int32_t* mask_of(const Draw& draw) const {
    return draw.mask < 0 ? nullptr : masks + draw.mask * mask_words(classes);
  }
  BACKSPOOL_PORTABLE const Draw& draw(int64_t row) const {
    return reinterpret_cast<const Draw*>(table + draws_at)[row];
  }
  BACKSPOOL_PORTABLE Adjustment* adjustments_of(const Draw& draw) const {
    return reinterpret_cast<Adjustment*>(table + draw.adjustments_at);
  }
};

}  // namespace backspool::kernel
