// Llama: RMS norms, rotary positions, grouped queries, and an MLP gated by SiLU.
#include "models/families/llama.h"

#include <cmath>

#include "framework/core/error.h"
#include "models/shape_config.h"

namespace backspool {
namespace {

void require_activation(const Json& value, Activation activation) {
  if (!value) return;
  const std::string name = value.string();
  const bool is_silu = name == "silu" || name == "swish";
  const bool is_gelu = name == "gelu_pytorch_tanh" || name == "gelu_new";
  refuse_if(activation == Activation::swiglu ? !is_silu : !is_gelu, value);
}

AttentionShape heads_in_config(const Json& config, int64_t width, const LlamaDefaults& defaults) {
  AttentionShape shape{.heads = size_in(config["num_attention_heads"], defaults.heads)};
  const bool takes_default = defaults.kv_heads && !config.has("num_key_value_heads");
  shape.kv_heads =
      size_in(config["num_key_value_heads"], takes_default ? *defaults.kv_heads : shape.heads);
  shape.head_size = size_in(config["head_dim"], defaults.head_size.value_or(width / shape.heads));
  check_heads(shape, config["head_dim"], config["num_key_value_heads"]);
  return shape;
}

void read_llama(const Json& config, DecoderSpec& spec) {
  read_llama_shape(config, spec);
  read_llama_rope(config, spec);
  require_full_attention(config);
  for (LayerSpec& layer : spec.layers) {
    layer.mixer.qkv_bias = layer.mixer.out_bias = config["attention_bias"].boolean(false);
    layer.feed_forward.bias = config["mlp_bias"].boolean(false);
  }
}

std::string new_llama(const ShapeConfig& shape) {
  shape.check_heads_divide_width();  // transformers asks this of Llama, whatever its head_dim.
  return json_text(new_llama_keys(shape));
}

}  // namespace

void read_llama_shape(const Json& config, DecoderSpec& spec, const LlamaDefaults& defaults) {
  spec.vocab_size = size_in(config["vocab_size"], defaults.vocab_size);
  spec.context = size_in(config["max_position_embeddings"], defaults.context);
  const int64_t depth =
      config["num_hidden_layers"].integer(1, DecoderSpec::kMaxLayers, defaults.depth);
  spec.width = size_in(config["hidden_size"], defaults.width);
  spec.final_norm = {NormKind::rms,
                     static_cast<float>(positive_in(config["rms_norm_eps"], defaults.eps))};
  const LayerSpec layer{
      .mixer = {heads_in_config(config, spec.width, defaults)},
      .feed_forward = {size_in(config[defaults.hidden_key], defaults.hidden), defaults.activation},
      .norm = spec.final_norm};
  require_activation(config[defaults.activation_key], defaults.activation);
  refuse_if(config["rope_interleaved"].boolean(false), config["rope_interleaved"]);
  refuse_if(!defaults.rotates_part && config["partial_rotary_factor"].number(1) != 1,
            config["partial_rotary_factor"]);
  spec.layers.assign(depth, layer);
}

void read_llama_rope(const Json& config, DecoderSpec& spec) {
  const RopeSpec rope = shared_rope_in(config, spec.context);
  for (LayerSpec& layer : spec.layers) layer.mixer.rope = rope;
}

void require_full_attention(const Json& config) {
  for (const Json& type : config["layer_types"].items())
    refuse_if(type.string() != "full_attention", type);
}

void name_llama_attention(const AttentionSpec& mixer, TensorNames& names) {
  const AttentionShape& shape = mixer.shape;
  const Range queries{0, shape.query_width()};
  const Range keys = Range{0, shape.kv_width()}.shifted(queries.end);
  names.norm({"attention_norm", "input_layernorm", {"attn_norm"}});
  names.linear({"attention.qkv", "self_attn.q_proj", {"attn_q"}}, queries);
  if (mixer.kv_projections() > 0)
    names.linear({"attention.qkv", "self_attn.k_proj", {"attn_k"}}, keys);
  if (mixer.kv_projections() > 1)
    names.linear({"attention.qkv", "self_attn.v_proj", {"attn_v"}}, keys.shifted(keys.count()));
  names.linear({"attention.out", "self_attn.o_proj", {"attn_output"}});
  names.norm({"attention.query_norm", "self_attn.q_norm", {"attn_q_norm"}});
  names.norm({"attention.key_norm", "self_attn.k_norm", {"attn_k_norm"}});
}

void name_llama_mlp(int64_t hidden, TensorNames& names) {
  names.linear({"mlp.up", "mlp.gate_proj", {"ffn_gate"}}, {0, hidden});
  names.linear({"mlp.up", "mlp.up_proj", {"ffn_up"}}, {hidden, 2 * hidden});
  names.linear({"mlp.down", "mlp.down_proj", {"ffn_down"}});
}

void name_llama_tensors(const DecoderSpec& spec, TensorNames& names) {
  names.vocabulary("embed_tokens");
  for (int64_t i = 0; i < spec.depth(); ++i) {
    names.enter_layer("layers", i);
    name_llama_attention(spec.layers[i].mixer, names);
    names.norm({"mlp_norm", "post_attention_layernorm", {"ffn_norm"}});
    name_llama_mlp(spec.layers[i].feed_forward.hidden, names);
  }
  names.leave_layers();
  names.norm({"norm", "norm", {"output_norm"}});
}

GgufNetwork llama_network(const DecoderSpec& /*spec*/) {
  return {.name = "llama", .rotates_neighbours = true};
}

JsonValue new_llama_keys(const ShapeConfig& shape) {
  if (shape.head_size() % 2 != 0) {
    refuse("{} is {}, but Llama's rotary positions need an even head size",
           shape.head_dim ? "head_dim" : "n_embd / n_head", shape.head_size());
  }
  if (!(shape.rope_theta > 0 && std::isfinite(shape.rope_theta)))
    refuse("rope_theta is {}; it must be a positive number", shape.rope_theta);
  return {{"max_position_embeddings", shape.block_size},
          {"num_hidden_layers", shape.n_layer},
          {"hidden_size", shape.n_embd},
          {"intermediate_size", shape.n_hidden.value_or(round_up(8 * shape.n_embd / 3, 64))},
          {"num_attention_heads", shape.n_head},
          {"num_key_value_heads", shape.kv_heads()},
          {"head_dim", shape.head_size()},
          {"hidden_act", "silu"},
          {"rms_norm_eps", 1e-5},
          {"attention_bias", shape.bias},
          {"mlp_bias", shape.bias},
          {"attention_dropout", 0.0},
          {"rope_theta", shape.rope_theta}};
}

extern const Family kLlama{
    .name = "llama",
    .architecture = "LlamaForCausalLM",
    .read = read_llama,
    .name_tensors = name_llama_tensors,
    .gguf = llama_network,
    .new_config = new_llama,
};

}  // namespace backspool
