// Gemma 3: Llama with a norm before and after each part and on each query and key head, all with
// gains of 1 + w; an MLP gated by GELU; and a scaled embedding. Most layers attend through a
// window, and have their own rotation. `gemma3` is the same text model beside a vision tower.
#include <algorithm>
#include <cmath>

#include "framework/core/error.h"
#include "models/families/llama.h"

namespace backspool {
namespace {

constexpr LlamaDefaults kGemma3Defaults{.context = 131072,
                                        .vocab_size = 262208,
                                        .depth = 26,
                                        .width = 2304,
                                        .hidden = 9216,
                                        .heads = 8,
                                        .kv_heads = 4,
                                        .head_size = 256,
                                        .activation_key = "hidden_activation",
                                        .activation = Activation::geglu};

/// transformers 4 has `rope_scaling` and a key for each theta, where 5 has `rope_parameters`.
RopeSpec gemma_rope_in(const Json& config, bool is_windowed, int64_t context) {
  for (const auto& [key, value] : config["rope_parameters"].members())
    refuse_if(key != "full_attention" && key != "sliding_attention", value);
  const Json newer =
      config["rope_parameters"][is_windowed ? "sliding_attention" : "full_attention"];
  const Json older = is_windowed ? Json() : config["rope_scaling"];
  const bool is_older = !older.members().empty();
  if (is_older && !older["rope_type"]) older.refuse_value("it needs a rope_type");
  const Json parameters = is_older ? older : newer;
  refuse_if(!parameters["truncate"].boolean(true), parameters["truncate"]);
  const double theta = is_windowed ? positive_in(config["rope_local_base_freq"], 1e4)
                                   : positive_in(config["rope_theta"], 1e6);
  return rope_in(parameters, positive_in(newer["rope_theta"], theta), context);
}

void read_gemma3(const Json& config, DecoderSpec& spec) {
  read_llama_shape(config, spec, kGemma3Defaults);
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping"})
    refuse_if(static_cast<bool>(config[key]), config[key]);
  refuse_if(config["use_bidirectional_attention"].boolean(false),
            config["use_bidirectional_attention"]);
  spec.embedding_scale = std::sqrt(static_cast<double>(spec.width));
  spec.final_norm.gain_offset = 1;
  spec.tie_embeddings = true;
  spec.pad_token = 0;
  spec.eos_tokens = {1};
  spec.bos_token = 2;

  const std::vector<bool> listed = windowed_layers_in(config["layer_types"], spec.depth());
  const int64_t period = size_in(config["sliding_window_pattern"], 6);
  const double scale = 1 / std::sqrt(multiplier_in(config["query_pre_attn_scalar"], 256));
  for (int64_t i = 0; i < spec.depth(); ++i) {
    const bool is_windowed = listed.empty() ? (i + 1) % period != 0 : listed[i];
    LayerSpec& layer = spec.layers[i];
    layer.norm = spec.final_norm;
    layer.post_norms = true;
    layer.mixer.shape.window = is_windowed ? size_in(config["sliding_window"], 4096) : 0;
    layer.mixer.shape.scale = static_cast<float>(scale);
    layer.mixer.rope = gemma_rope_in(config, is_windowed, spec.context);
    layer.mixer.qk_norm = true;
    layer.mixer.qkv_bias = layer.mixer.out_bias = config["attention_bias"].boolean(false);
  }
}

void name_gemma3_tensors(const DecoderSpec& spec, TensorNames& names) {
  names.vocabulary("embed_tokens");
  for (int64_t i = 0; i < spec.depth(); ++i) {
    names.enter_layer("layers", i);
    name_llama_attention(spec.layers[i].mixer, names);
    names.norm({"attention_post_norm", "post_attention_layernorm", {"post_attention_norm"}});
    names.norm({"mlp_norm", "pre_feedforward_layernorm", {"ffn_norm"}});
    name_llama_mlp(spec.layers[i].feed_forward.hidden, names);
    names.norm({"mlp_post_norm", "post_feedforward_layernorm", {"post_ffw_norm"}});
  }
  names.leave_layers();
  names.norm({"norm", "norm", {"output_norm"}});
}

void name_gemma3_tensors_beside_vision(const DecoderSpec& spec, TensorNames& names) {
  names.prefix = "model.language_model.";
  names.older_prefix = "language_model.model.";
  names.older_head_prefix = "language_model.";
  name_gemma3_tensors(spec, names);
}

GgufNetwork gemma3_network(const DecoderSpec& spec) {
  const auto is_global = [](const LayerSpec& layer) { return layer.mixer.shape.window == 0; };
  const int64_t period = std::ranges::find_if(spec.layers, is_global) - spec.layers.begin() + 1;
  for (int64_t i = 0; i < spec.depth(); ++i) {
    const LayerSpec& layer = spec.layers[i];
    const RopeSpec::Scaling scaling = layer.mixer.rope.value_or(RopeSpec()).scaling;
    const bool can_scale = scaling == RopeSpec::Scaling::none ||
                           (scaling == RopeSpec::Scaling::linear && is_global(layer));
    const char* lacks = layer.mixer.out_bias                          ? "attention_bias"
                        : is_global(layer) != ((i + 1) % period == 0) ? "irregular layer_types"
                        : !can_scale ? "rotary scaling but a linear one of the global layers"
                                     : nullptr;
    if (lacks != nullptr)
      refuse("llama.cpp's gemma3 has no {}; export this model as a folder", lacks);
  }
  // It reads no scale for the scores, but knows the 27B model's by its depth.
  const AttentionSpec& first = spec.layers[0].mixer;
  const int64_t its_scalar =
      spec.depth() == 62 ? spec.width / first.shape.heads : first.shape.head_size;
  GgufNetwork network{.name = "gemma3",
                      .has_window = true,
                      .query_scale = first.shape.scale * std::sqrt(static_cast<float>(its_scalar))};
  if (period == 1) return network;
  network.keys = {
      {"attention.sliding_window", static_cast<uint32_t>(first.shape.window)},
      {"attention.sliding_window_pattern", static_cast<uint32_t>(period)},
      {"rope.freq_base_swa", static_cast<float>(first.rope.value_or(RopeSpec()).theta)}};
  return network;
}

}  // namespace

extern const Family kGemma3Text{
    .name = "gemma3_text",
    .architecture = "Gemma3ForCausalLM",
    .read = read_gemma3,
    .name_tensors = name_gemma3_tensors,
    .gguf = gemma3_network,
    .overflows_float16 = true,
    .tokenizer = {"GemmaTokenizer"},
};

extern const Family kGemma3{
    .name = "gemma3",
    .architecture = "Gemma3ForConditionalGeneration",
    .read = read_gemma3,
    .name_tensors = name_gemma3_tensors_beside_vision,
    .gguf = gemma3_network,
    .overflows_float16 = true,
    .tokenizer = {"GemmaTokenizer"},
    .text_module = "language_model",
};

}  // namespace backspool
