// Gemma 4: Gemma 3's block, with plain gains, unscaled scores, a norm on each value head, a stored
// number that scales each block's output, and capped logits. Its global layers have wider heads, of
// which only a part is rotated. In the large models their keys also serve as values. The small
// models have embeddings for each layer, and their later layers use earlier layers' keys and
// values. Some have experts beside each MLP. `gemma4` is the same text model beside parts that see
// and hear.
#include <algorithm>
#include <charconv>
#include <cmath>

#include "framework/core/error.h"
#include "models/families/experts.h"

namespace backspool {
namespace {

constexpr LlamaDefaults kGemma4Defaults{.context = 131072,
                                        .vocab_size = 262144,
                                        .depth = 30,
                                        .width = 2304,
                                        .hidden = 9216,
                                        .heads = 8,
                                        .kv_heads = 4,
                                        .head_size = 256,
                                        .activation_key = "hidden_activation",
                                        .activation = Activation::geglu};

bool has_window(const LayerSpec& layer) { return layer.mixer.shape.window > 0; }

RopeSpec gemma4_rope_in(const Json& config, bool is_windowed, int64_t context) {
  if (!config["rope_parameters"])
    return is_windowed ? RopeSpec{.theta = 1e4} : RopeSpec{.theta = 1e6, .turning_share = 0.25};
  const Json own = config["rope_parameters"][is_windowed ? "sliding_attention" : "full_attention"];
  const double theta = positive_in(own["rope_theta"]);
  refuse_if(!own["truncate"].boolean(true), own["truncate"]);
  if (own["rope_type"].string() != "proportional") return rope_in(own, theta, context);
  const double share = own["partial_rotary_factor"].number(1);
  if (!(share >= 0 && share <= 1))
    own["partial_rotary_factor"].refuse_value("it must be between 0 and 1");
  return {.theta = theta,
          .scaling = RopeSpec::Scaling::linear,
          .factor = positive_in(own["factor"], 1),
          .turning_share = share};
}

void change_heads(AttentionShape& shape, const Json& size, int64_t usual_size,
                  const Json& kv_heads) {
  shape.head_size = size_in(size, usual_size);
  shape.kv_heads = size_in(kv_heads, shape.kv_heads);
  check_heads(shape, size, kv_heads);
}

/// Published configs have two keys for the global layers. transformers writes each layer's own.
void read_heads_of_layers(const Json& config, DecoderSpec& spec) {
  const Json listed = config["per_layer_config"];
  for (LayerSpec& layer : spec.layers) {
    if (config.has("per_layer_config") || has_window(layer)) continue;
    change_heads(layer.mixer.shape, config["global_head_dim"], 512,
                 layer.mixer.keys_are_values ? config["num_global_key_value_heads"] : Json());
  }
  for (const auto& [number, own] : listed.members()) {
    int64_t index = -1;
    const char* end = number.data() + number.size();
    if (std::from_chars(number.data(), end, index).ptr != end || index < 0 || index >= spec.depth())
      own.refuse_value("the model has no such layer");
    for (const auto& [key, value] : own.members())
      refuse_if(key != "head_dim" && key != "num_key_value_heads", value);
    AttentionShape& shape = spec.layers[index].mixer.shape;
    change_heads(shape, own["head_dim"], shape.head_size, own["num_key_value_heads"]);
  }
  for (const LayerSpec& layer : spec.layers) {
    const AttentionShape& own = layer.mixer.shape;
    const AttentionShape& first =
        std::ranges::find(spec.layers, has_window(layer), has_window)->mixer.shape;
    if (own.head_size != first.head_size || own.kv_heads != first.kv_heads)
      listed.refuse_value("layers of one type need the same heads");
  }
}

/// Each of the last layers borrows from the last layer of its type that comes before them all.
void read_shared_layers(const Json& config, DecoderSpec& spec) {
  const Json count = config["num_kv_shared_layers"];
  const int64_t first = spec.depth() - count.integer(0, spec.depth(), 0);
  const bool doubles_mlp = config["use_double_wide_mlp"].boolean(false);
  for (int64_t i = first; i < spec.depth(); ++i) {
    LayerSpec& layer = spec.layers[i];
    for (int64_t earlier = 0; earlier < first; ++earlier) {
      if (has_window(spec.layers[earlier]) == has_window(layer)) layer.mixer.lender = earlier;
    }
    if (!layer.mixer.lender)
      count.refuse_value("each of those layers needs one of its type before them");
    if (doubles_mlp) layer.feed_forward.hidden *= 2;
  }
}

void read_layer_embeddings(const Json& config, DecoderSpec& spec) {
  spec.layer_embedding_width =
      config["hidden_size_per_layer_input"].integer(0, DecoderSpec::kMaxSize / spec.depth(), 256);
  const Json rows = config["vocab_size_per_layer_input"];
  if (spec.layer_embedding_width > 0 && size_in(rows, 262144) != spec.vocab_size)
    rows.refuse_value("it must equal vocab_size");
}

void read_gemma4_experts(const Json& config, DecoderSpec& spec) {
  if (!config["enable_moe_block"].boolean(false)) return;
  const ExpertsSpec experts =
      experts_in(config["num_experts"], config["top_k_experts"],
                 {.each = {size_in(config["moe_intermediate_size"]), Activation::geglu},
                  .normalizes = true,
                  .beside = ExpertsSpec::Beside::normed_mlp});
  for (LayerSpec& layer : spec.layers) layer.experts = experts;
}

void name_gemma4_experts(const ExpertsSpec& experts, TensorNames& names) {
  names.norm({"dense_post_norm", "post_feedforward_layernorm_1", {"post_ffw_norm_1"}});
  names.tensor({"router_norm.gain", "router.scale", {"ffn_gate_inp.scale"}});
  names.linear({"experts.router", "router.proj", {"ffn_gate_inp"}});
  names.tensor({"experts.scales", "router.per_expert_scale", {"ffn_down_exps.scale"}});
  names.norm({"experts_norm", "pre_feedforward_layernorm_2", {"pre_ffw_norm_2"}});
  name_experts(experts, "experts", names);
  names.norm({"experts_post_norm", "post_feedforward_layernorm_2", {"post_ffw_norm_2"}});
}

void read_gemma4(const Json& config, DecoderSpec& spec) {
  read_llama_shape(config, spec, kGemma4Defaults);
  refuse_if(static_cast<bool>(config["rope_scaling"]), config["rope_scaling"]);
  refuse_if(config["use_bidirectional_attention"].string("vision") != "vision",
            config["use_bidirectional_attention"]);
  if (const Json cap = config["final_logit_softcapping"])
    spec.logit_cap = static_cast<float>(multiplier_in(cap));
  spec.embedding_scale = std::sqrt(static_cast<double>(spec.width));
  spec.tie_embeddings = true;
  spec.pad_token = 0;
  spec.eos_tokens = {1};
  spec.bos_token = 2;

  const std::vector<bool> listed = windowed_layers_in(config["layer_types"], spec.depth());
  for (int64_t i = 0; i < spec.depth(); ++i) {
    const bool is_windowed =
        i + 1 < spec.depth() && (listed.empty() ? (i + 1) % 6 != 0 : listed[i]);
    LayerSpec& layer = spec.layers[i];
    layer.post_norms = true;
    layer.scales_output = true;
    layer.mixer.shape.window = is_windowed ? size_in(config["sliding_window"], 512) : 0;
    layer.mixer.shape.scale = 1;
    layer.mixer.rope = gemma4_rope_in(config, is_windowed, spec.context);
    layer.mixer.qk_norm = layer.mixer.value_norm = true;
    layer.mixer.qkv_bias = layer.mixer.out_bias = config["attention_bias"].boolean(false);
    layer.mixer.keys_are_values = config["attention_k_eq_v"].boolean(false) && !is_windowed;
  }
  read_heads_of_layers(config, spec);
  read_shared_layers(config, spec);
  read_layer_embeddings(config, spec);
  read_gemma4_experts(config, spec);
}

void name_gemma4_tensors(const DecoderSpec& spec, TensorNames& names) {
  names.vocabulary("embed_tokens");
  names.tensor(
      {"layer_embeddings.table", "embed_tokens_per_layer.weight", {"per_layer_token_embd.weight"}});
  names.linear(
      {"layer_embeddings.projection", "per_layer_model_projection", {"per_layer_model_proj"}});
  names.norm({"layer_embeddings.rms", "per_layer_projection_norm", {"per_layer_proj_norm"}});
  for (int64_t i = 0; i < spec.depth(); ++i) {
    names.enter_layer("layers", i);
    name_llama_attention(spec.layers[i].mixer, names);
    if (spec.layers[i].mixer.lender) {
      for (const char* module : {"self_attn.k_proj", "self_attn.v_proj", "self_attn.k_norm"})
        names.leftover(module);
    }
    names.norm({"attention_post_norm", "post_attention_layernorm", {"post_attention_norm"}});
    names.norm({"mlp_norm", "pre_feedforward_layernorm", {"ffn_norm"}});
    name_llama_mlp(spec.layers[i].feed_forward.hidden, names);
    if (spec.experts() != nullptr) name_gemma4_experts(*spec.experts(), names);
    names.norm({"mlp_post_norm", "post_feedforward_layernorm", {"post_ffw_norm"}});
    names.linear({"embedding.gate", "per_layer_input_gate", {"inp_gate"}});
    names.linear({"embedding.out", "per_layer_projection", {"proj"}});
    names.norm({"embedding.post_norm", "post_per_layer_input_norm", {"post_norm"}});
    names.tensor({"output_scale", "layer_scalar", {"layer_output_scale.weight"}});
  }
  names.leave_layers();
  names.norm({"norm", "norm", {"output_norm"}});
}

void name_gemma4_tensors_beside_others(const DecoderSpec& spec, TensorNames& names) {
  names.prefix = "model.language_model.";
  name_gemma4_tensors(spec, names);
}

/// It takes the last two layers that have keys for the windowed lender and the global one.
void refuse_what_llama_cpp_lacks(const DecoderSpec& spec, int64_t first_shared) {
  for (const LayerSpec& layer : spec.layers) {
    const AttentionSpec& mixer = layer.mixer;
    const RopeSpec rope = mixer.rope.value_or(RopeSpec());
    const bool is_plain = rope.factor == 1 && rope.turning_share == 1;
    const char* lacks =
        mixer.out_bias                            ? "attention_bias"
        : rope.scaling == RopeSpec::Scaling::yarn ? "YaRN"
        : has_window(layer) && !is_plain          ? "scaled or partial rotation in a windowed layer"
        : first_shared < 2                        ? "fewer than two layers with their own keys"
        : mixer.lender && *mixer.lender != first_shared - (has_window(layer) ? 2 : 1)
            ? "num_kv_shared_layers that do not follow a windowed and then a global layer"
            : nullptr;
    if (lacks != nullptr)
      refuse("llama.cpp's gemma4 cannot have {}; export this model as a folder", lacks);
  }
}

GgufNetwork gemma4_network(const DecoderSpec& spec) {
  const auto count = [](int64_t n) { return static_cast<uint32_t>(n); };
  std::vector<bool> windowed;
  int64_t shared = 0;
  for (const LayerSpec& layer : spec.layers) {
    windowed.push_back(has_window(layer));
    if (layer.mixer.lender) ++shared;
  }
  refuse_what_llama_cpp_lacks(spec, spec.depth() - shared);
  const auto found = std::ranges::find_if(spec.layers, has_window);
  const AttentionSpec& local = (found != spec.layers.end() ? *found : spec.layers[0]).mixer;
  const GgufNetwork network{
      .name = "gemma4",
      .keys = {{"attention.sliding_window",
                count(local.shape.window > 0 ? local.shape.window : spec.context)},
               {"attention.sliding_window_pattern", windowed},
               {"attention.shared_kv_layers", count(shared)},
               {"attention.key_length_swa", count(local.shape.head_size)},
               {"attention.value_length_swa", count(local.shape.head_size)},
               {"rope.dimension_count_swa", count(local.shape.head_size)},
               {"rope.freq_base_swa", static_cast<float>(local.rope.value_or(RopeSpec()).theta)},
               {"embedding_length_per_layer_input", count(spec.layer_embedding_width)},
               {"final_logit_softcapping", spec.logit_cap}},
      .has_window = true,
      .needs_rope_divisors = true,
      .printed_tokens = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>",
                         "<|tool_response>", "<tool_response|>", "<|\"|>"},
      .ollama_needs_merges = true,
      .ollama_has_own_template = true};
  return spec.experts() != nullptr ? with_experts(network, spec) : network;
}

}  // namespace

extern const Family kGemma4Text{
    .name = "gemma4_text",
    .architecture = "Gemma4ForCausalLM",
    .read = read_gemma4,
    .name_tensors = name_gemma4_tensors,
    .gguf = gemma4_network,
    .vocabulary_keys = {"vocab_size", "vocab_size_per_layer_input"},
    .reads_per_layer_config = true,
    .overflows_float16 = true,
};

extern const Family kGemma4{
    .name = "gemma4",
    .architecture = "Gemma4ForConditionalGeneration",
    .read = read_gemma4,
    .name_tensors = name_gemma4_tensors_beside_others,
    .gguf = gemma4_network,
    .vocabulary_keys = kGemma4Text.vocabulary_keys,
    .reads_per_layer_config = true,
    .overflows_float16 = true,
    .text_module = "language_model",
};

}  // namespace backspool
