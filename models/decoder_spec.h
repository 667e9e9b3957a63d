#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "framework/core/dtype.h"
#include "framework/core/layer_kinds.h"

namespace backspool {

/// How a model stretches its rotary frequencies to reach a longer context.
struct RopeScaling {
  enum class Kind : uint8_t { none, linear, llama3 };
  Kind kind = Kind::none;
  double factor = 1;
  double low_freq_factor = 1, high_freq_factor = 4;
  int64_t original_context = 0;
};

/// How new weights are drawn.
enum class InitStyle : uint8_t { nanogpt, modern };

/// Everything that tells one decoder from another.
struct DecoderSpec {
  /// Limits on the number of layers and on every other size, far above any real model.
  static constexpr int64_t kMaxLayers = 4096, kMaxSize = int64_t{1} << 24;

  /// Hugging Face's `model_type`: "gpt2", "llama", "mistral", "qwen2", "qwen3".
  std::string family;
  int64_t vocab_size = 0, context = 0;
  int64_t layers = 0, width = 0, hidden = 0;
  AttentionShape attention;
  /// Whether each layer attends through `attention.window`. Empty means that all do.
  std::vector<bool> windowed_layers;

  NormKind norm = NormKind::layer;
  float norm_eps = 1e-5F;
  Activation activation = Activation::gelu_tanh;
  bool learned_positions = true;  ///< Otherwise rotary.
  double rope_theta = 10000;
  RopeScaling rope_scaling;
  bool qk_norm = false;  ///< Each query and key head is normalised.
  bool qkv_bias = false, out_bias = false, mlp_bias = false, norm_bias = false;
  bool tie_embeddings = true;
  float dropout = 0;
  InitStyle init_style = InitStyle::nanogpt;
  DType stored = DType::float32;  ///< What config.json says of its weights, for planning memory.

  /// For config.json; they do not change the network.
  std::vector<int32_t> eos_tokens;
  int32_t bos_token = -1;
  /// In a rotary family, looking it up gives its row no gradient. Below 0, it counts from the end.
  std::optional<int32_t> pad_token;
};

}  // namespace backspool
