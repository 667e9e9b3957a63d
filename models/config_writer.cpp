// Writes config.json so that transformers 4 and 5 both read it.
#include <cctype>

#include "models/hugging_face.h"

namespace backspool {
namespace {

void add_gpt2(const DecoderSpec& spec, JsonObject& config) {
  config.add("architectures", std::vector<std::string>{"GPT2LMHeadModel"})
      .add("n_positions", spec.context)
      .add("n_layer", spec.layers)
      .add("n_embd", spec.width)
      .add("n_head", spec.attention.heads)
      .add("n_inner", spec.hidden)
      .add("activation_function", spec.activation == Activation::gelu_erf ? "gelu" : "gelu_new")
      .add("layer_norm_epsilon", spec.norm_eps);
  for (const char* key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) config.add(key, spec.dropout);
  if (!spec.qkv_bias) config.add("backspool_bias", false);
}

void add_window(const DecoderSpec& spec, JsonObject& config) {
  const int64_t window = spec.attention.window;
  config.add_raw("sliding_window", window > 0 ? std::to_string(window) : "null");
  if (spec.family == "mistral") return;
  config.add("use_sliding_window", window > 0);
  std::vector<std::string> types;
  types.reserve(spec.windowed_layers.size());
  for (const bool is_windowed : spec.windowed_layers) {
    types.emplace_back(is_windowed && window > 0 ? "sliding_attention" : "full_attention");
  }
  if (!types.empty()) config.add("layer_types", types);
}

void add_rotary_family(const DecoderSpec& spec, JsonObject& config) {
  std::string architecture = spec.family + "ForCausalLM";
  architecture[0] = static_cast<char>(std::toupper(architecture[0]));
  config.add("architectures", std::vector{architecture})
      .add("max_position_embeddings", spec.context)
      .add("num_hidden_layers", spec.layers)
      .add("hidden_size", spec.width)
      .add("intermediate_size", spec.hidden)
      .add("num_attention_heads", spec.attention.heads)
      .add("num_key_value_heads", spec.attention.kv_heads)
      .add("head_dim", spec.attention.head_size)
      .add("hidden_act", "silu")
      .add("rms_norm_eps", spec.norm_eps)
      .add("attention_bias", spec.out_bias)
      .add("mlp_bias", spec.mlp_bias)
      .add("attention_dropout", spec.dropout)
      .add("rope_theta", spec.rope_theta);
  const RopeScaling& scaling = spec.rope_scaling;
  if (scaling.kind == RopeScaling::Kind::linear) {
    config.add("rope_scaling",
               JsonObject().add("rope_type", "linear").add("factor", scaling.factor));
  } else if (scaling.kind == RopeScaling::Kind::llama3) {
    config.add("rope_scaling",
               JsonObject()
                   .add("rope_type", "llama3")
                   .add("factor", scaling.factor)
                   .add("low_freq_factor", scaling.low_freq_factor)
                   .add("high_freq_factor", scaling.high_freq_factor)
                   .add("original_max_position_embeddings", scaling.original_context));
  }
  if (spec.family != "llama") add_window(spec, config);
}

}  // namespace

std::string config_json(const DecoderSpec& spec, DType dtype) {
  JsonObject config =
      JsonObject().add("model_type", spec.family).add("vocab_size", spec.vocab_size);
  if (spec.family == "gpt2") {
    add_gpt2(spec, config);
  } else {
    add_rotary_family(spec, config);
  }
  const auto id = [](int32_t token) { return token >= 0 ? std::to_string(token) : "null"; };
  config.add("tie_word_embeddings", spec.tie_embeddings)
      .add_raw("bos_token_id", id(spec.bos_token));
  if (spec.eos_tokens.size() > 1) {
    config.add("eos_token_id", spec.eos_tokens);
  } else {
    config.add_raw("eos_token_id", id(spec.eos_tokens.empty() ? -1 : spec.eos_tokens[0]));
  }
  // Without a version, transformers takes a large tokenizer for an old, faulty one of Mistral's.
  config.add("transformers_version", "5.0.0");
  return config.add("torch_dtype", name_of(dtype)).add("dtype", name_of(dtype)).file();
}

}  // namespace backspool
