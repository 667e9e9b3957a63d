// Qwen3 with a mixture of experts in place of the MLP, in all its layers or in some.
#include <set>

#include "framework/core/error.h"
#include "models/families/experts.h"
#include "models/shape_config.h"

namespace backspool {

namespace {

constexpr LlamaDefaults kQwen3MoeDefaults{.context = 32768,
                                          .vocab_size = 151936,
                                          .depth = 24,
                                          .width = 2048,
                                          .hidden = 6144,
                                          .heads = 32,
                                          .kv_heads = 4};

void read_qwen3_moe(const Json& config, DecoderSpec& spec) {
  read_llama_shape(config, spec, kQwen3MoeDefaults);
  read_llama_rope(config, spec);
  require_full_attention(config);
  const bool has_window = config["use_sliding_window"].boolean(false);
  const int64_t window =
      has_window ? size_in(config["sliding_window"], config.has("sliding_window") ? 0 : 4096) : 0;
  const ExpertsSpec experts =
      experts_in(expert_count_in(config), config["num_experts_per_tok"],
                 {.count = 128,
                  .used = 8,
                  .each = {size_in(config["moe_intermediate_size"], 768), Activation::swiglu},
                  .normalizes = config["norm_topk_prob"].boolean(false)});
  const int64_t step = size_in(config["decoder_sparse_step"], 1);
  std::set<int64_t> dense;
  for (const Json& index : config["mlp_only_layers"].items())
    dense.insert(index.integer(0, INT32_MAX));
  for (int64_t i = 0; i < spec.depth(); ++i) {
    LayerSpec& layer = spec.layers[i];
    layer.mixer.shape.window = window;
    layer.mixer.qk_norm = true;
    layer.mixer.qkv_bias = layer.mixer.out_bias = config["attention_bias"].boolean(false);
    if ((i + 1) % step == 0 && !dense.contains(i)) layer.experts = experts;
  }
}

void name_qwen3_moe_tensors(const DecoderSpec& spec, TensorNames& names) {
  names.vocabulary("embed_tokens");
  for (int64_t i = 0; i < spec.depth(); ++i) {
    const LayerSpec& layer = spec.layers[i];
    names.enter_layer("layers", i);
    name_llama_attention(layer.mixer, names);
    names.norm({"mlp_norm", "post_attention_layernorm", {"ffn_norm"}});
    name_llama_mlp(layer.feed_forward.hidden, names);
    names.tensor({"experts.router.weight", "mlp.gate.weight", {"ffn_gate_inp.weight"}});
    if (layer.experts) name_experts(*layer.experts, "mlp.experts", names);
  }
  names.leave_layers();
  names.norm({"norm", "norm", {"output_norm"}});
}

GgufNetwork qwen3_moe_network(const DecoderSpec& spec) {
  GgufNetwork network = find_family("qwen3")->gguf(spec);
  network.name = "qwen3moe";
  return with_experts(std::move(network), spec);
}

std::string new_qwen3_moe(const ShapeConfig& shape) {
  JsonValue config = JsonValue::parse(find_family("qwen3")->new_config(shape));
  const int64_t used = shape.n_expert_used.value_or(2), hidden = config["intermediate_size"];
  config.update({{"num_experts", shape.n_expert.value_or(8)},
                 {"num_experts_per_tok", used},
                 {"moe_intermediate_size", shape.n_expert_hidden.value_or(ceil_div(hidden, used))},
                 {"norm_topk_prob", true}});
  return json_text(config);
}

}  // namespace

extern const Family kQwen3Moe{
    .name = "qwen3_moe",
    .architecture = "Qwen3MoeForCausalLM",
    .read = read_qwen3_moe,
    .name_tensors = name_qwen3_moe_tensors,
    .gguf = qwen3_moe_network,
    .new_config = new_qwen3_moe,
    .own_keys = {"n_expert", "n_expert_used", "n_expert_hidden", "router_loss"},
    .tokenizer = {"Qwen2Tokenizer"},
};

}  // namespace backspool
