// Everything that tells one decoder from another. Each file in families/ makes one from a
// config.json, and decoder.cpp and layers/ build the network that it describes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "framework/core/dtype.h"
#include "framework/core/layer_kinds.h"
#include "framework/io/json.h"
#include "models/rope.h"

namespace backspool {

struct Family;

struct NormSpec {
  NormKind kind = NormKind::layer;
  float eps = 1e-5F;
  bool bias = false;
  float gain_offset = 0;  ///< Added to each stored gain.
};

struct AttentionSpec {
  AttentionShape shape;  ///< With its window and the scale of its scores.
  std::optional<RopeSpec> rope;
  bool qk_norm = false;     ///< Each query and key head goes through an RMS norm.
  bool value_norm = false;  ///< So does each value head, with no gain.
  bool qkv_bias = false, out_bias = false;
  bool keys_are_values = false;   ///< One projection makes both.
  std::optional<int64_t> lender;  ///< The earlier layer whose keys and values this one uses.
  bool has_sinks = false;         ///< Each head has a learnt score that adds nothing to its output.
  bool has_output_gate = false;   ///< A projection before the queries' gates it, through a sigmoid.

  /// How many of the two, keys and values, it projects itself.
  int64_t kv_projections() const { return lender ? 0 : keys_are_values ? 1 : 2; }
  int64_t gate_width() const { return has_output_gate ? shape.query_width() : 0; }
  int64_t projected_width() const {
    return gate_width() + shape.query_width() + kv_projections() * shape.kv_width();
  }
};

struct MlpSpec {
  int64_t hidden = 0;
  Activation activation = Activation::gelu_tanh;
  bool bias = false;
};

/// A mixture of experts, of which each token goes through those that a router chooses.
struct ExpertsSpec {
  /// What becomes of the layer's ordinary MLP. See layers/experts.cpp.
  enum class Beside : uint8_t { nothing, gated_mlp, normed_mlp };

  int64_t count = 0, used = 0;
  MlpSpec each;             ///< It is gated. With a bias, the router has one too.
  bool normalizes = false;  ///< The chosen experts' weights are made to add up to 1.
  bool is_mxfp4 = false;    ///< As its files have them.
  Beside beside = Beside::nothing;
};

/// One block: x += mixer(norm(x)), and then x += feed_forward(norm(x)).
struct LayerSpec {
  AttentionSpec mixer;   ///< Moves information between positions.
  MlpSpec feed_forward;  ///< Works on each position alone.
  NormSpec norm;
  bool post_norms = false;     ///< Each part's output is normalised too, before it is added.
  bool scales_output = false;  ///< At its end, a stored number multiplies x.
  std::optional<ExpertsSpec> experts;   ///< In place of the MLP, or beside it.
  std::optional<DeltaShape> delta_net;  ///< In place of attention.

  bool has_mlp() const { return !experts || experts->beside != ExpertsSpec::Beside::nothing; }
  /// The size of its matrices, in rows of the model's width.
  int64_t rows() const {
    const auto of = [](const MlpSpec& mlp) {
      return (inputs_per_output(mlp.activation) + 1) * mlp.hidden;
    };
    const int64_t mixing = delta_net ? delta_net->width() + delta_net->value_width()
                                     : mixer.projected_width() + mixer.shape.query_width();
    return mixing + (has_mlp() ? of(feed_forward) : 0) +
           (experts ? experts->count * of(experts->each) : 0);
  }
};

/// How new weights are drawn.
enum class InitStyle : uint8_t { nanogpt, modern };

struct DecoderSpec {
  /// Limits on the number of layers and on every other size, far above any real model.
  static constexpr int64_t kMaxLayers = 4096, kMaxSize = int64_t{1} << 24;

  const Family* family = nullptr;
  Json config;  ///< The config.json that it was read from, which a save writes back.

  int64_t vocab_size = 0, context = 0, width = 0;
  bool learned_positions = false;
  std::vector<LayerSpec> layers;
  NormSpec final_norm;
  bool tie_embeddings = false;
  /// These multiply a token's embedding, what each part of a layer adds, and the logits.
  double embedding_scale = 1, residual_scale = 1, logit_scale = 1;
  float logit_cap = 0;                ///< If not 0, a logit z becomes cap * tanh(z / cap).
  int64_t layer_embedding_width = 0;  ///< See layers/layer_embeddings.h.

  float dropout = 0;
  InitStyle init_style = InitStyle::nanogpt;
  DType stored = DType::float32;  ///< What config.json says of its weights, for planning memory.

  /// For config.json; they do not change the network.
  std::vector<int32_t> eos_tokens;
  int32_t bos_token = -1;
  /// The token whose row gets no gradient from being looked up. Below 0, it counts from the end.
  std::optional<int32_t> pad_token;

  int64_t depth() const { return std::ssize(layers); }
  /// Every layer that has experts has the same. Null if none does.
  const ExpertsSpec* experts() const {
    for (const LayerSpec& layer : layers) {
      if (layer.experts) return &*layer.experts;
    }
    return nullptr;
  }
  /// The n for which just every nth layer has attention, or 0 if there is none.
  int64_t attention_interval() const {
    const auto has_attention = [](const LayerSpec& layer) { return !layer.delta_net; };
    const int64_t n = std::ranges::find_if(layers, has_attention) - layers.begin() + 1;
    for (int64_t i = 0; i < depth(); ++i) {
      if (has_attention(layers[i]) != ((i + 1) % n == 0)) return 0;
    }
    return n;
  }
  bool lends_keys(int64_t index) const {
    return std::ranges::any_of(layers, [&](const LayerSpec& l) { return l.mixer.lender == index; });
  }
};

}  // namespace backspool
