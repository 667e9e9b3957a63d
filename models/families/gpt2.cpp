// GPT-2: learned positions, layer norms, and an MLP with GELU.
#include "framework/core/error.h"
#include "framework/io/json_writer.h"
#include "models/families/config_keys.h"
#include "models/families/family.h"
#include "models/families/tensor_names.h"
#include "models/shape_config.h"

namespace backspool {
namespace {

Activation gelu_in(const Json& value) {
  const std::string name = value.string("gelu_new");
  if (name == "gelu") return Activation::gelu_erf;
  refuse_if(name != "gelu_new" && name != "gelu_pytorch_tanh" && name != "gelu_fast", value);
  return Activation::gelu_tanh;
}

void read_gpt2(const Json& config, DecoderSpec& spec) {
  // The other families' names for these sizes win over GPT-2's own.
  const auto either = [&](const char* common, const char* own) {
    return config[config[common] ? common : own];
  };
  spec.vocab_size = size_in(config["vocab_size"], 50257);
  spec.context = size_in(either("max_position_embeddings", "n_positions"), 1024);
  spec.width = size_in(either("hidden_size", "n_embd"), 768);
  spec.learned_positions = spec.tie_embeddings = true;
  const Json head_count = either("num_attention_heads", "n_head");
  const int64_t heads = size_in(head_count, 12);
  if (spec.width % heads != 0) head_count.refuse_value("it must divide n_embd");
  refuse_if(!config["scale_attn_weights"].boolean(true), config["scale_attn_weights"]);
  for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"})
    refuse_if(config[key].boolean(false), config[key]);

  const bool bias = config["backspool_bias"].boolean(true);
  const auto eps = static_cast<float>(positive_in(config["layer_norm_epsilon"], 1e-5));
  spec.final_norm = {NormKind::layer, eps, bias};
  const LayerSpec layer{
      .mixer = {.shape = {heads, heads, spec.width / heads}, .qkv_bias = bias, .out_bias = bias},
      .feed_forward = {size_in(config["n_inner"], 4 * spec.width),
                       gelu_in(config["activation_function"]), bias},
      .norm = spec.final_norm};
  spec.layers.assign(either("num_hidden_layers", "n_layer").integer(1, DecoderSpec::kMaxLayers, 12),
                     layer);
}

void name_gpt2_tensors(const DecoderSpec& spec, TensorNames& names) {
  names.prefix = "transformer.";
  names.is_conv1d = true;
  names.vocabulary("wte");
  names.positions("wpe");
  for (int64_t i = 0; i < spec.depth(); ++i) {
    names.enter_layer("h", i);
    names.norm({"attention_norm", "ln_1", {"attn_norm"}});
    names.linear({"attention.qkv", "attn.c_attn", {"attn_qkv"}});
    names.linear({"attention.out", "attn.c_proj", {"attn_output"}});
    names.norm({"mlp_norm", "ln_2", {"ffn_norm"}});
    names.linear({"mlp.up", "mlp.c_fc", {"ffn_up"}});
    names.linear({"mlp.down", "mlp.c_proj", {"ffn_down"}});
  }
  names.leave_layers();
  names.norm({"norm", "ln_f", {"output_norm"}});
}

std::string new_gpt2(const ShapeConfig& shape) {
  if (shape.kv_heads() != shape.n_head) {
    refuse("n_kv_head ({}) must equal n_head ({}) in GPT-2; set model to llama to group queries",
           shape.kv_heads(), shape.n_head);
  }
  shape.check_heads_divide_width();
  if (shape.head_size() * shape.n_head != shape.n_embd) {
    refuse("head_dim is {}, but in GPT-2 it is n_embd / n_head; remove it, or set model to llama",
           shape.head_size());
  }
  JsonValue config = {{"n_positions", shape.block_size},
                      {"n_layer", shape.n_layer},
                      {"n_embd", shape.n_embd},
                      {"n_head", shape.n_head},
                      {"n_inner", shape.n_hidden.value_or(4 * shape.n_embd)},
                      {"activation_function", "gelu_new"},
                      {"layer_norm_epsilon", 1e-5},
                      {"attn_pdrop", 0.0},
                      {"embd_pdrop", 0.0},
                      {"resid_pdrop", 0.0}};
  if (!shape.bias) config["backspool_bias"] = false;
  return json_text(config);
}

}  // namespace

extern const Family kGpt2{
    .name = "gpt2",
    .architecture = "GPT2LMHeadModel",
    .read = read_gpt2,
    .name_tensors = name_gpt2_tensors,
    .gguf = [](const DecoderSpec& /*spec*/) { return GgufNetwork{"gpt2"}; },
    .new_config = new_gpt2,
    .dropout_keys = {"resid_pdrop", "attn_pdrop", "embd_pdrop"},
    .freezes_padding = false,
    .tokenizer = {"GPT2Tokenizer"},
};

}  // namespace backspool
