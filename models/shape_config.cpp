#include "models/shape_config.h"

#include <cmath>
#include <string_view>

#include "framework/core/error.h"

namespace backspool {
namespace {

void check_size(std::string_view key, int64_t value, int64_t limit = DecoderSpec::kMaxSize) {
  if (value < 1 || value > limit) refuse("{} is {}; set it between 1 and {}", key, value, limit);
}

void check_shape(const ShapeConfig& shape) {
  if (shape.model != "gpt2" && shape.model != "llama" && shape.model != "qwen3") {
    refuse("model is '{}'; choose gpt2, llama or qwen3, or name a checkpoint in init_from",
           shape.model);
  }
  const int64_t kv_heads = shape.n_kv_head.value_or(shape.n_head);
  check_size("n_layer", shape.n_layer, DecoderSpec::kMaxLayers);
  check_size("n_head", shape.n_head);
  check_size("n_kv_head", kv_heads);
  check_size("n_embd", shape.n_embd);
  check_size("n_hidden", shape.n_hidden.value_or(1));
  check_size("head_dim", shape.head_dim.value_or(1), DecoderSpec::kMaxSize / shape.n_head);
  check_size("vocab_size", shape.vocab_size);
  check_size("block_size", shape.block_size);
  // transformers asks this of Llama too, whatever its head_dim.
  if (shape.n_embd % shape.n_head != 0 && !(shape.model == "qwen3" && shape.head_dim)) {
    refuse("n_embd ({}) must be a multiple of n_head ({})", shape.n_embd, shape.n_head);
  }
  if (shape.n_head % kv_heads != 0) {
    refuse("n_head ({}) must be a multiple of n_kv_head ({})", shape.n_head, kv_heads);
  }
  if (!(shape.dropout >= 0 && shape.dropout < 1)) {
    refuse("dropout is {}; it must be at least 0 and less than 1", shape.dropout);
  }
}

void make_gpt2(const ShapeConfig& shape, DecoderSpec& spec) {
  if (spec.attention.kv_heads != spec.attention.heads) {
    refuse("n_kv_head ({}) must equal n_head ({}) in GPT-2; set model to llama to group queries",
           spec.attention.kv_heads, spec.attention.heads);
  }
  if (spec.attention.query_width() != spec.width) {
    refuse("head_dim is {}, but in GPT-2 it is n_embd / n_head; remove it, or set model to llama",
           spec.attention.head_size);
  }
  spec.hidden = shape.n_hidden.value_or(4 * shape.n_embd);
  spec.norm_bias = shape.bias;
}

void make_llama(const ShapeConfig& shape, DecoderSpec& spec) {
  if (spec.attention.head_size % 2 != 0) {
    refuse("{} is {}, but Llama's rotary positions need an even head size",
           shape.head_dim ? "head_dim" : "n_embd / n_head", spec.attention.head_size);
  }
  if (!(shape.rope_theta > 0 && std::isfinite(shape.rope_theta))) {
    refuse("rope_theta is {}; it must be a positive number", shape.rope_theta);
  }
  spec.hidden = shape.n_hidden.value_or((8 * shape.n_embd / 3 + 63) / 64 * 64);
  spec.norm = NormKind::rms;
  spec.activation = Activation::swiglu;
  spec.learned_positions = false;
  spec.rope_theta = shape.rope_theta;
  if (shape.model != "qwen3") return;
  spec.qk_norm = true;
  spec.norm_eps = 1e-6F;
  spec.mlp_bias = false;
}

}  // namespace

DecoderSpec spec_from_shape(const ShapeConfig& shape) {
  check_shape(shape);
  DecoderSpec spec{
      .family = shape.model,
      .vocab_size = shape.vocab_size,
      .context = shape.block_size,
      .layers = shape.n_layer,
      .width = shape.n_embd,
      .attention = {.heads = shape.n_head,
                    .kv_heads = shape.n_kv_head.value_or(shape.n_head),
                    .head_size = shape.head_dim.value_or(shape.n_embd / shape.n_head)},
      .qkv_bias = shape.bias,
      .out_bias = shape.bias,
      .mlp_bias = shape.bias,
      .tie_embeddings = shape.tie_embeddings,
      .dropout = static_cast<float>(shape.dropout),
      .init_style = shape.init_style == "modern" ? InitStyle::modern : InitStyle::nanogpt,
  };
  if (shape.model == "gpt2") {
    make_gpt2(shape, spec);
  } else {
    make_llama(shape, spec);
  }
  return spec;
}

ShapeConfig shape_of(const DecoderSpec& spec) {
  return {
      .model = spec.learned_positions ? "gpt2"
               : spec.qk_norm         ? "qwen3"
                                      : "llama",
      .n_layer = spec.layers,
      .n_head = spec.attention.heads,
      .n_embd = spec.width,
      .n_kv_head = spec.attention.kv_heads,
      .n_hidden = spec.hidden,
      .head_dim = spec.attention.head_size,
      .bias = spec.qkv_bias || spec.mlp_bias,
      .dropout = spec.dropout,
      .rope_theta = spec.rope_theta,
      .tie_embeddings = spec.tie_embeddings,
      .vocab_size = spec.vocab_size,
      .block_size = spec.context,
  };
}

}  // namespace backspool
