// The contracts of a gated delta net. Each value head keeps a state S, a matrix of fixed size in
// place of a KV cache. With q and k of its key head, each token does this:
//
//   S = decay S      u = beta (v - S k)      S += u k^T      out = S q
//
// A token's row of the projection x has the queries, keys and values, which are the channels. Then
// come z, which gates the output, and b and a for each value head.
#pragma once

#include <cstdint>

#include "framework/backends/generation_kernels.h"
#include "framework/core/dtype.h"
#include "framework/core/layer_kinds.h"

namespace backspool::kernel {

/// The tokens of a call. A sequence begins with a state of zeros, and zeros before its first token.
struct DeltaRows {
  /// A sequence that keeps only some of its new tokens has at most this many.
  static constexpr int kMostDrafted = 72;

  int64_t batch = 0, length = 0;
  const int32_t* positions = nullptr;  ///< As in `Packing`. Optional, and never with a cache.
  /// With a cache, the batch is one row. In place of its pages, each sequence has the number of its
  /// slot, and how many of its new tokens are kept there. The rest are a draft.
  Sequences sequences;
  /// Slots, `stride` apart. Each has [value_heads, value_size, key_size], and then the latest
  /// channels before the convolution, as [taps - 1, channels]. At position 0 they hold anything.
  float* states = nullptr;
  int64_t stride = 0;

  /// One row, or one sequence of a cache.
  struct Run {
    int64_t first, length, position, kept;
    float* state;
  };

  BACKSPOOL_PORTABLE int64_t tokens() const { return batch * length; }
  BACKSPOOL_PORTABLE int64_t runs() const { return sequences ? sequences.count : batch; }
  BACKSPOOL_PORTABLE Run run(int64_t index) const {
    if (!sequences) return {index * length, length, 0, 0, nullptr};
    const Sequences::Entry& entry = sequences.table[index];
    const int32_t* own = sequences.pages_of(entry);
    return {entry.first, entry.length, entry.position, own[1], states + own[0] * stride};
  }
  BACKSPOOL_PORTABLE Run run_of(int64_t token) const {
    if (!sequences) return run(token / length);
    if (token < sequences.singles) return run(token);
    int64_t low = sequences.singles;
    for (int64_t high = sequences.count - 1; low < high;) {
      const int64_t middle = (low + high + 1) / 2;
      sequences.table[middle].first <= token ? low = middle : high = middle - 1;
    }
    return run(low);
  }
  /// How many tokens of its sequence come before a token of that run.
  BACKSPOOL_PORTABLE int64_t position_of(const Run& own, int64_t token) const {
    return positions != nullptr ? positions[token] : own.position + token - own.first;
  }
};

/// qkv = silu(the causal convolution of each channel). Each query and key head is then divided by
/// sqrt(its squared norm + kEps), and each query by sqrt(key_size). For each value head,
/// log(decay) = -exp(log_rate) * softplus(a + step_bias), and beta = sigmoid(b).
struct DeltaInputs {
  static constexpr float kEps = 1e-6F;

  In x;                    ///< [tokens, shape.width()]
  In taps;                 ///< [shape.taps, channels]. The last is for the token itself.
  In log_rate, step_bias;  ///< [value_heads]
  Out qkv;                 ///< [tokens, channels]
  float* gates = nullptr;  ///< [tokens, value_heads, 2]: log(decay), and beta.
  DeltaRows rows;
  DeltaShape shape;
};

/// The rule above.
struct DeltaRule {
  In qkv;
  const float* gates = nullptr;
  Out out;  ///< [tokens, value_heads, value_size]
  DeltaRows rows;
  DeltaShape shape;
};

/// y = rms_norm(each head of x) * gain * silu(z).
struct GatedNorm {
  In x;     ///< [tokens, value_heads, value_size]
  In z;     ///< The same, but its rows are shape.width() apart.
  In gain;  ///< [value_size]
  Out y;
  int64_t tokens = 0;
  DeltaShape shape;
  float eps = 0;
};

// The gradients are never with a cache.

struct GatedNormBackward {
  GatedNorm forward;  ///< Its `y` is not used.
  In dy;
  Out dx, dz;      ///< Laid out as `x` and `z` are.
  Out gain_terms;  ///< As `x` is. Its heads add up to the gain's gradient. Optional.
};

/// What the rule's gradient is made of.
struct DeltaGradients {
  Out dqk;                  ///< [tokens, value_heads, 2, key_size]: each value head's part.
  Out dv;                   ///< [tokens, value_heads, value_size]
  float* dgates = nullptr;  ///< [tokens, value_heads, 2]: by log(decay), and by log(beta).
};

struct DeltaRuleBackward {
  DeltaRule forward;  ///< Its `out` is not used.
  In dout;
  DeltaGradients d;
};

struct DeltaInputsBackward {
  DeltaInputs forward;  ///< Its `qkv` is not used.
  DeltaGradients d;     ///< Read.
  Out dx;               ///< The columns of z are left alone.
  Target dtaps;         ///< Optional.
  /// [2, tokens, value_heads]: what adds up to the gradients of `log_rate` and of `step_bias`.
  float* terms = nullptr;
};

/// One value head's gates, from its b and a.
struct DeltaGates {
  float log_decay, beta;
  float slope;  ///< Of log_decay by a.

  BACKSPOOL_PORTABLE static DeltaGates of(float b, float a, float log_rate, float step_bias) {
    const float step = a + step_bias, rate = expf(log_rate);
    return {-rate * (step > 20 ? step : log1pf(expf(step))), 1 / (1 + expf(-b)),
            -rate / (1 + expf(-step))};
  }
};

}  // namespace backspool::kernel
