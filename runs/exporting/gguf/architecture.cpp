#include "runs/exporting/gguf/architecture.h"

#include <algorithm>
#include <array>

#include "framework/core/reporting.h"
#include "framework/io/text.h"
#include "models/rope.h"

namespace backspool::gguf {
namespace {

/// Each is replaced wherever it occurs, in this order.
constexpr std::array<std::pair<const char*, const char*>, 25> kNameParts = {{
    {"lm_head", "output"},
    {"transformer.wte", "token_embd"},
    {"transformer.wpe", "position_embd"},
    {"transformer.ln_f", "output_norm"},
    {"transformer.h.", "blk."},
    {"ln_1", "attn_norm"},
    {"attn.c_attn", "attn_qkv"},
    {"attn.c_proj", "attn_output"},
    {"ln_2", "ffn_norm"},
    {"mlp.c_fc", "ffn_up"},
    {"mlp.c_proj", "ffn_down"},
    {"model.embed_tokens", "token_embd"},
    {"model.norm", "output_norm"},
    {"model.layers.", "blk."},
    {"input_layernorm", "attn_norm"},
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"post_attention_layernorm", "ffn_norm"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
}};

/// llama.cpp's `llama` also takes biases, any head size and Llama 3's scaling, so it stands in for
/// Mistral, and for a Qwen2 that its `qwen2` cannot hold.
std::string network_for(const DecoderSpec& spec) {
  const bool is_stretched = spec.rope_scaling.kind == RopeScaling::Kind::llama3;
  if (spec.family == "qwen3" && (spec.out_bias || is_stretched)) {
    refuse("llama.cpp's qwen3 has no {}, which this model has; export it as a folder",
           is_stretched ? "llama3 rotary scaling" : "attention_bias");
  }
  const bool is_usual = !is_stretched && spec.attention.query_width() == spec.width;
  return spec.family == "mistral" || (spec.family == "qwen2" && !is_usual) ? "llama" : spec.family;
}

/// None of these networks has a window there, and they agree with ours until it is full.
int64_t exact_context(const DecoderSpec& spec) {
  const int64_t window = spec.attention.window;
  const bool is_used =
      spec.windowed_layers.empty() || std::ranges::count(spec.windowed_layers, true) > 0;
  if (window == 0 || window >= spec.context || !is_used) return spec.context;
  note("note: llama.cpp has no sliding window for this model, so the file's context is {}, not {}",
       window, spec.context);
  return window;
}

std::vector<float> divisors_of(const DecoderSpec& spec) {
  DecoderSpec plain = spec;
  plain.rope_scaling = {};
  std::vector<float> divisors = rope_frequencies(plain);
  std::ranges::transform(divisors, rope_frequencies(spec), divisors.begin(), std::divides());
  return divisors;
}

}  // namespace

Architecture::Architecture(const DecoderSpec& spec)
    : name(network_for(spec)), head_size_(spec.attention.head_size) {
  const auto set = [&](const char* key, Value value) { keys[name + "." + key] = std::move(value); };
  const auto set_size = [&](const char* key, int64_t size) {
    set(key, static_cast<uint32_t>(size));
  };
  keys["general.architecture"] = name;
  set_size("context_length", exact_context(spec));
  set_size("block_count", spec.layers);
  set_size("embedding_length", spec.width);
  set_size("feed_forward_length", spec.hidden);
  set_size("attention.head_count", spec.attention.heads);
  set_size("attention.head_count_kv", spec.attention.kv_heads);
  if (spec.learned_positions) {
    set("attention.layer_norm_epsilon", spec.norm_eps);
    if (spec.activation == Activation::gelu_erf)
      note("note: llama.cpp has GELU's tanh form, which differs from this model's by up to 0.0005");
    return;
  }
  set("attention.layer_norm_rms_epsilon", spec.norm_eps);
  for (const char* key : {"attention.key_length", "attention.value_length", "rope.dimension_count"})
    set_size(key, head_size_);
  set("rope.freq_base", static_cast<float>(spec.rope_theta));
  switch (spec.rope_scaling.kind) {
    case RopeScaling::Kind::none:
      break;
    case RopeScaling::Kind::linear:
      set("rope.scaling.type", std::string("linear"));
      set("rope.scaling.factor", static_cast<float>(spec.rope_scaling.factor));
      break;
    case RopeScaling::Kind::llama3:
      rope_divisors = divisors_of(spec);
  }
}

int64_t Architecture::interleaved_rows(const std::string& tensor) const {
  const bool is_rotated =
      tensor.find(".attn_q.") != std::string::npos || tensor.find(".attn_k.") != std::string::npos;
  return name == "llama" && is_rotated ? head_size_ : 0;
}

std::string tensor_name(const std::string& in_transformers) {
  std::string name = in_transformers;
  for (const auto& [theirs, ours] : kNameParts) name = replaced(name, theirs, ours);
  return name;
}

std::vector<float> interleave(const std::vector<float>& values, int64_t head_size, int64_t width) {
  std::vector<float> result(values.size());
  for (int64_t row = 0; row < std::ssize(values) / width; ++row) {
    const int64_t place = row % head_size;
    const int64_t from = row - place + place / 2 + place % 2 * (head_size / 2);
    std::copy_n(&values[from * width], width, &result[row * width]);
  }
  return result;
}

}  // namespace backspool::gguf
