#include "models/shape_keys.h"

#include <cmath>
#include <string_view>

#include "framework/core/error.h"

namespace backspool {
namespace {

void check_size_key(std::string_view key, int64_t value, int64_t limit = DecoderSpec::kMaxSize) {
  if (value < 1 || value > limit) refuse("{} is {}; set it between 1 and {}", key, value, limit);
}

void check_keys(const ShapeKeys& keys) {
  if (keys.model != "gpt2" && keys.model != "llama") {
    refuse("model is '{}'; choose gpt2 or llama, or name a checkpoint in init_from", keys.model);
  }
  const int64_t kv_heads = keys.n_kv_head.value_or(keys.n_head);
  check_size_key("n_layer", keys.n_layer, DecoderSpec::kMaxLayers);
  check_size_key("n_head", keys.n_head);
  check_size_key("n_kv_head", kv_heads);
  check_size_key("n_embd", keys.n_embd);
  check_size_key("n_hidden", keys.n_hidden.value_or(1));
  check_size_key("vocab_size", keys.vocab_size);
  check_size_key("block_size", keys.block_size);
  if (keys.n_embd % keys.n_head != 0) {
    refuse("n_embd ({}) must be a multiple of n_head ({})", keys.n_embd, keys.n_head);
  }
  if (keys.n_head % kv_heads != 0) {
    refuse("n_head ({}) must be a multiple of n_kv_head ({})", keys.n_head, kv_heads);
  }
  if (!(keys.dropout >= 0 && keys.dropout < 1)) {
    refuse("dropout is {}; it must be at least 0 and less than 1", keys.dropout);
  }
}

void make_gpt2(const ShapeKeys& keys, DecoderSpec& spec) {
  if (spec.attention.kv_heads != spec.attention.heads) {
    refuse("n_kv_head ({}) must equal n_head ({}) in GPT-2; set model to llama to group queries",
           spec.attention.kv_heads, spec.attention.heads);
  }
  spec.hidden = keys.n_hidden.value_or(4 * keys.n_embd);
  spec.norm_bias = keys.bias;
}

void make_llama(const ShapeKeys& keys, DecoderSpec& spec) {
  if (spec.attention.head_size % 2 != 0) {
    refuse("n_embd / n_head is {}, but Llama's rotary positions need an even head size",
           spec.attention.head_size);
  }
  if (!(keys.rope_theta > 0 && std::isfinite(keys.rope_theta))) {
    refuse("rope_theta is {}; it must be a positive number", keys.rope_theta);
  }
  spec.hidden = keys.n_hidden.value_or((8 * keys.n_embd / 3 + 63) / 64 * 64);
  spec.norm = NormKind::rms;
  spec.activation = Activation::swiglu;
  spec.learned_positions = false;
  spec.rope_theta = keys.rope_theta;
}

}  // namespace

DecoderSpec spec_from_keys(const ShapeKeys& keys) {
  check_keys(keys);
  DecoderSpec spec{
      .family = keys.model,
      .vocab_size = keys.vocab_size,
      .context = keys.block_size,
      .layers = keys.n_layer,
      .width = keys.n_embd,
      .attention = {.heads = keys.n_head,
                    .kv_heads = keys.n_kv_head.value_or(keys.n_head),
                    .head_size = keys.n_embd / keys.n_head},
      .qkv_bias = keys.bias,
      .out_bias = keys.bias,
      .mlp_bias = keys.bias,
      .tie_embeddings = keys.tie_embeddings,
      .dropout = static_cast<float>(keys.dropout),
  };
  if (keys.model == "gpt2") {
    make_gpt2(keys, spec);
  } else {
    make_llama(keys, spec);
  }
  return spec;
}

ShapeKeys keys_of(const DecoderSpec& spec) {
  return {
      .model = spec.learned_positions ? "gpt2" : "llama",
      .n_layer = spec.layers,
      .n_head = spec.attention.heads,
      .n_embd = spec.width,
      .n_kv_head = spec.attention.kv_heads,
      .n_hidden = spec.hidden,
      .bias = spec.qkv_bias || spec.mlp_bias,
      .dropout = spec.dropout,
      .rope_theta = spec.rope_theta,
      .tie_embeddings = spec.tie_embeddings,
      .vocab_size = spec.vocab_size,
      .block_size = spec.context,
  };
}

}  // namespace backspool
