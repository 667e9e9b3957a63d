// Writes config.json so that transformers 4 and 5 both read it.
#include <cctype>

#include "framework/io/json_writer.h"
#include "models/hugging_face.h"

namespace backspool {
namespace {

void add_gpt2(const DecoderSpec& spec, JsonValue& config) {
  config.update(
      {{"architectures", {"GPT2LMHeadModel"}},
       {"n_positions", spec.context},
       {"n_layer", spec.layers},
       {"n_embd", spec.width},
       {"n_head", spec.attention.heads},
       {"n_inner", spec.hidden},
       {"activation_function", spec.activation == Activation::gelu_erf ? "gelu" : "gelu_new"},
       {"layer_norm_epsilon", decimal(spec.norm_eps)}});
  for (const char* key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"})
    config[key] = decimal(spec.dropout);
  if (!spec.qkv_bias) config["backspool_bias"] = false;
}

void add_window(const DecoderSpec& spec, JsonValue& config) {
  const int64_t window = spec.attention.window;
  config["sliding_window"] = window > 0 ? JsonValue(window) : JsonValue();
  if (spec.family == "mistral") return;
  config["use_sliding_window"] = window > 0;
  for (const bool is_windowed : spec.windowed_layers) {
    config["layer_types"].push_back(is_windowed && window > 0 ? "sliding_attention"
                                                              : "full_attention");
  }
}

void add_rotary_family(const DecoderSpec& spec, JsonValue& config) {
  std::string architecture = spec.family + "ForCausalLM";
  architecture[0] = static_cast<char>(std::toupper(architecture[0]));
  config.update({{"architectures", {architecture}},
                 {"max_position_embeddings", spec.context},
                 {"num_hidden_layers", spec.layers},
                 {"hidden_size", spec.width},
                 {"intermediate_size", spec.hidden},
                 {"num_attention_heads", spec.attention.heads},
                 {"num_key_value_heads", spec.attention.kv_heads},
                 {"head_dim", spec.attention.head_size},
                 {"hidden_act", "silu"},
                 {"rms_norm_eps", decimal(spec.norm_eps)},
                 {"attention_bias", spec.out_bias},
                 {"mlp_bias", spec.mlp_bias},
                 {"attention_dropout", decimal(spec.dropout)},
                 {"rope_theta", spec.rope_theta}});
  const RopeScaling& scaling = spec.rope_scaling;
  if (scaling.kind == RopeScaling::Kind::linear) {
    config["rope_scaling"] = {{"rope_type", "linear"}, {"factor", scaling.factor}};
  } else if (scaling.kind == RopeScaling::Kind::llama3) {
    config["rope_scaling"] = {{"rope_type", "llama3"},
                              {"factor", scaling.factor},
                              {"low_freq_factor", scaling.low_freq_factor},
                              {"high_freq_factor", scaling.high_freq_factor},
                              {"original_max_position_embeddings", scaling.original_context}};
  }
  if (spec.family != "llama") add_window(spec, config);
}

}  // namespace

std::string config_json(const DecoderSpec& spec, DType dtype) {
  JsonValue config = {{"model_type", spec.family}, {"vocab_size", spec.vocab_size}};
  if (spec.family == "gpt2") {
    add_gpt2(spec, config);
  } else {
    add_rotary_family(spec, config);
  }
  const auto id = [](int32_t token) { return token >= 0 ? JsonValue(token) : JsonValue(); };
  const std::vector<int32_t>& ends = spec.eos_tokens;
  config.update(
      {{"tie_word_embeddings", spec.tie_embeddings},
       {"bos_token_id", id(spec.bos_token)},
       {"eos_token_id", ends.size() > 1 ? JsonValue(ends) : id(ends.empty() ? -1 : ends[0])},
       {"pad_token_id", spec.pad_token ? JsonValue(*spec.pad_token) : JsonValue()},
       // Without it, transformers takes a large tokenizer for a faulty one of Mistral's.
       {"transformers_version", "5.0.0"},
       {"torch_dtype", name_of(dtype)},
       {"dtype", name_of(dtype)}});
  return json_file(config);
}

}  // namespace backspool
