// Granite: Llama with multipliers on its embeddings, its attention scores, what each layer adds,
// and its logits. Granite 4 is published as `granitemoehybrid`, even where it has neither experts
// nor Mamba layers.
#include "models/families/llama.h"

namespace backspool {
namespace {

void read_granite_multipliers(const Json& config, DecoderSpec& spec) {
  spec.embedding_scale = multiplier_in(config["embedding_multiplier"], 1);
  spec.residual_scale = multiplier_in(config["residual_multiplier"], 1);
  spec.logit_scale = 1 / multiplier_in(config["logits_scaling"], 1);
  for (LayerSpec& layer : spec.layers) {
    layer.mixer.shape.scale = static_cast<float>(multiplier_in(config["attention_multiplier"], 1));
    layer.mixer.qkv_bias = layer.mixer.out_bias = config["attention_bias"].boolean(false);
  }
}

void read_granite(const Json& config, DecoderSpec& spec) {
  read_llama_shape(config, spec);
  read_llama_rope(config, spec);
  require_full_attention(config);
  read_granite_multipliers(config, spec);
  for (LayerSpec& layer : spec.layers) layer.feed_forward.bias = config["mlp_bias"].boolean(false);
}

void read_granite_hybrid(const Json& config, DecoderSpec& spec) {
  read_llama_shape(config, spec, {.hidden = 1024, .hidden_key = "shared_intermediate_size"});
  if (config["position_embedding_type"].string("") == "rope") read_llama_rope(config, spec);
  read_granite_multipliers(config, spec);
  if (config["num_local_experts"].integer(0, INT32_MAX, 8) != 0)
    config["num_local_experts"].refuse_value("only Granite without experts is supported");
  const Json types = config[config["layers_block_type"] ? "layers_block_type" : "layer_types"];
  for (const Json& type : types.items()) {
    if (type.string() != "attention" && type.string() != "full_attention")
      type.refuse_value("only Granite whose layers are all attention is supported");
  }
  if (std::ssize(types.items()) != spec.depth())
    types.refuse_value("it needs \"attention\" for each layer");
}

void name_granite_hybrid_tensors(const DecoderSpec& spec, TensorNames& names) {
  names.vocabulary("embed_tokens");
  for (int64_t i = 0; i < spec.depth(); ++i) {
    names.enter_layer("layers", i);
    name_llama_attention(spec.layers[i].mixer, names);
    names.norm({"mlp_norm", "post_attention_layernorm", {"ffn_norm"}});
    names.linear({"mlp.up", "shared_mlp.input_linear", {"ffn_gate", "ffn_up"}});
    names.linear({"mlp.down", "shared_mlp.output_linear", {"ffn_down"}});
  }
  names.leave_layers();
  names.norm({"norm", "norm", {"output_norm"}});
}

GgufNetwork granite_network(const DecoderSpec& spec) {
  const AttentionSpec& mixer = spec.layers[0].mixer;
  return {.name = "granite",
          .keys = {{"embedding_scale", static_cast<float>(spec.embedding_scale)},
                   {"residual_scale", static_cast<float>(spec.residual_scale)},
                   {"logit_scale", static_cast<float>(1 / spec.logit_scale)},  // It divides.
                   {"attention.scale", mixer.shape.scale},
                   {"rope.scaling.finetuned", mixer.rope.has_value()}},  // Its switch for RoPE.
          .rotates_neighbours = true};
}

}  // namespace

extern const Family kGranite{
    .name = "granite",
    .architecture = "GraniteForCausalLM",
    .read = read_granite,
    .name_tensors = name_llama_tensors,
    .gguf = granite_network,
    .tokenizer = {.is_imposed = true},
};

extern const Family kGraniteHybrid{
    .name = "granitemoehybrid",
    .architecture = "GraniteMoeHybridForCausalLM",
    .read = read_granite_hybrid,
    .name_tensors = name_granite_hybrid_tensors,
    .gguf = granite_network,
    .tokenizer = {.is_imposed = true},
};

}  // namespace backspool
