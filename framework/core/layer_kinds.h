// The choices that models make and kernels carry out.
#pragma once

#include <cmath>
#include <cstdint>

#include "framework/core/portable.h"

namespace backspool {

enum class NormKind : uint8_t { layer, rms };

/// A norm multiplies by (its stored gain + offset) * scale. Gemma stores its gains less 1, and a
/// model that scales its logits does so in its last norm.
struct GainForm {
  float offset = 0;
  float scale = 1;

  BACKSPOOL_PORTABLE float of(float stored) const { return (stored + offset) * scale; }
};

/// `swiglu` and `geglu` are gated, by SiLU and by `gelu_tanh`. Their input is twice as wide as
/// their output: first the gates and then the values. So is that of gpt-oss's `clamped_swiglu`,
/// which is g * sigmoid(1.702 g) * (v + 1) once the gate g is at most 7 and the value v within 7.
enum class Activation : uint8_t { gelu_tanh, gelu_erf, swiglu, geglu, clamped_swiglu };
constexpr float kSwigluLimit = 7, kSwigluSteepness = 1.702F;

/// How many inputs an activation takes for each output.
BACKSPOOL_PORTABLE constexpr int64_t inputs_per_output(Activation activation) {
  return activation == Activation::gelu_tanh || activation == Activation::gelu_erf ? 1 : 2;
}

/// The layout of causal self-attention. Query head h reads key and value head h / group().
struct AttentionShape {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t window = 0;  ///< A query sees this many positions, its own included; 0 is all.
  float scale = 0;     ///< Multiplies the scores; 0 is 1 / sqrt(head_size).

  float score_scale() const {
    return scale != 0 ? scale : 1 / std::sqrt(static_cast<float>(head_size));
  }
  BACKSPOOL_PORTABLE int64_t group() const { return heads / kv_heads; }
  BACKSPOOL_PORTABLE int64_t query_width() const { return heads * head_size; }
  BACKSPOOL_PORTABLE int64_t kv_width() const { return kv_heads * head_size; }
  /// A row of the fused projection holds all queries, then all keys, then all values.
  BACKSPOOL_PORTABLE int64_t qkv_width() const { return query_width() + 2 * kv_width(); }
};

/// The layout of a gated delta net. Value head h has the query and key head h / group().
struct DeltaShape {
  static constexpr int64_t kLargestHead = 256, kMostTaps = 8;

  int64_t key_heads = 0, value_heads = 0;
  int64_t key_size = 0, value_size = 0;
  int64_t taps = 0;  ///< Of its convolution.

  bool is_supported() const {
    const auto fits = [](int64_t size, int64_t most) { return size >= 1 && size <= most; };
    return fits(key_heads, value_heads) && value_heads % key_heads == 0 && fits(taps, kMostTaps) &&
           fits(key_size, kLargestHead) && fits(value_size, kLargestHead);
  }
  DeltaShape with_key_heads(int64_t count) const {
    return {count, count * group(), key_size, value_size, taps};
  }
  BACKSPOOL_PORTABLE int64_t group() const { return value_heads / key_heads; }
  BACKSPOOL_PORTABLE int64_t key_width() const { return key_heads * key_size; }
  BACKSPOOL_PORTABLE int64_t value_width() const { return value_heads * value_size; }
  /// These three describe a row of its projection. See backends/delta_kernels.h.
  BACKSPOOL_PORTABLE int64_t channels() const { return 2 * key_width() + value_width(); }
  BACKSPOOL_PORTABLE int64_t gates_at() const { return channels() + value_width(); }
  BACKSPOOL_PORTABLE int64_t width() const { return gates_at() + 2 * value_heads; }
  /// What a sequence keeps: its heads' matrices, and in all.
  BACKSPOOL_PORTABLE int64_t matrix_floats() const { return value_width() * key_size; }
  int64_t state_floats() const { return matrix_floats() + (taps - 1) * channels(); }
};

/// How the next token is drawn. Penalties apply first, and then the temperature, top-k, top-p
/// and min-p.
struct Sampling {
  float presence_penalty = 0;  ///< Subtracted from the logit of each token already drawn.
  float temperature = 1;       ///< 0 takes the largest logit, and the lowest id among equals.
  int64_t top_k = 0;           ///< Keeps logits no less than the kth largest; 0 is off.
  /// Keeps a token if the likelier ones hold less than this share of what is left.
  float top_p = 1;
  uint64_t seed = 0;
  float min_p = 0;  ///< Keeps a token that is at least this much as likely as the likeliest.
  /// Divides the logit of each token in the prompt or already drawn, or multiplies a negative one.
  float repetition_penalty = 1;
  float frequency_penalty = 0;  ///< Subtracted from a token's logit for each time it was drawn.
};

}  // namespace backspool
