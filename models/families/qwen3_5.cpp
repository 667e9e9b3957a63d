// Qwen3.5 and its successors. Most layers mix with a gated delta net. The others have Qwen3's
// attention, with a gate on its output, and rotate only the start of each head. Gains are stored
// less 1. `qwen3_5_moe` has experts beside a shared one, and without `_text` the model also sees.
#include <array>
#include <cmath>

#include "framework/core/error.h"
#include "models/families/experts.h"
#include "models/shape_config.h"

namespace backspool {
namespace {

constexpr LlamaDefaults kDenseQwen35{.context = 32768,
                                     .vocab_size = 248320,
                                     .depth = 32,
                                     .width = 4096,
                                     .hidden = 12288,
                                     .heads = 16,
                                     .kv_heads = 4,
                                     .head_size = 256,
                                     .rotates_part = true};
constexpr LlamaDefaults kSparseQwen35{.context = 32768,
                                      .vocab_size = 248320,
                                      .depth = 40,
                                      .width = 2048,
                                      .hidden = 512,
                                      .heads = 16,
                                      .kv_heads = 2,
                                      .head_size = 256,
                                      .hidden_key = "shared_expert_intermediate_size",
                                      .rotates_part = true};

/// Text has the same position on all three of `mrope_section`'s axes, so that key changes nothing.
RopeSpec partial_rope_in(const Json& config, int64_t context, int64_t head_size) {
  RopeSpec rope = shared_rope_in(config, context, 10000, true);
  const Json own = rope_parameters_in(config)["partial_rotary_factor"];
  const Json share = own ? own : config["partial_rotary_factor"];
  const double size = std::floor(share.number(0.25) * static_cast<double>(head_size));
  if (!(size >= 2 && size <= static_cast<double>(head_size)) || std::fmod(size, 2) != 0)
    share.refuse_value("it must rotate an even part of head_dim");
  rope.rotated_size = static_cast<int64_t>(size);
  // YaRN would lengthen only that part.
  if (rope.rotated_size < head_size) rope.rotated_length = std::exchange(rope.attention_factor, 1);
  return rope;
}

DeltaShape delta_shape_in(const Json& config) {
  const DeltaShape shape{
      .key_heads = config["linear_num_key_heads"].integer(1, 4096, 16),
      .value_heads = config["linear_num_value_heads"].integer(1, 4096, 32),
      .key_size = config["linear_key_head_dim"].integer(1, DeltaShape::kLargestHead, 128),
      .value_size = config["linear_value_head_dim"].integer(1, DeltaShape::kLargestHead, 128),
      .taps = config["linear_conv_kernel_dim"].integer(1, DeltaShape::kMostTaps, 4)};
  if (!shape.is_supported())
    config["linear_num_key_heads"].refuse_value("it must divide linear_num_value_heads");
  return shape;
}

void read_layers(const Json& config, DecoderSpec& spec, const LlamaDefaults& defaults) {
  read_llama_shape(config, spec, defaults);
  refuse_if(!config["attn_output_gate"].boolean(true), config["attn_output_gate"]);
  spec.final_norm.gain_offset = 1;
  const Json interval = config["full_attention_interval"], types = config["layer_types"];
  const std::vector<bool> listed = layers_of_type_in(types, spec.depth(), "linear_attention");
  for (int64_t i = 0; i < spec.depth(); ++i) {
    LayerSpec& layer = spec.layers[i];
    layer.norm = spec.final_norm;
    layer.mixer.rope = partial_rope_in(config, spec.context, layer.mixer.shape.head_size);
    layer.mixer.qk_norm = layer.mixer.has_output_gate = true;
    layer.mixer.qkv_bias = layer.mixer.out_bias = config["attention_bias"].boolean(false);
    if (listed.empty() ? (i + 1) % size_in(interval, 4) != 0 : listed[i])
      layer.delta_net = delta_shape_in(config);
  }
  if (std::ranges::all_of(spec.layers, [](auto& layer) { return layer.delta_net.has_value(); }))
    (listed.empty() ? interval : types).refuse_value("at least one layer needs full attention");
}

void read_dense(const Json& config, DecoderSpec& spec) { read_layers(config, spec, kDenseQwen35); }

void read_sparse(const Json& config, DecoderSpec& spec) {
  read_layers(config, spec, kSparseQwen35);
  refuse_if(!config["mlp_only_layers"].items().empty(), config["mlp_only_layers"]);
  refuse_if(!config["norm_topk_prob"].boolean(true), config["norm_topk_prob"]);
  const ExpertsSpec experts =
      experts_in(config["num_experts"], config["num_experts_per_tok"],
                 {.count = 256,
                  .used = 8,
                  .each = {size_in(config["moe_intermediate_size"], 512), Activation::swiglu},
                  .normalizes = true,
                  .beside = ExpertsSpec::Beside::gated_mlp});
  for (LayerSpec& layer : spec.layers) layer.experts = experts;
}

/// Their q_proj has each head's query and then its gate. And they pair the halves of a head's
/// rotated start, where we pair the halves of the whole head.
void name_gated_attention(const AttentionSpec& mixer, TensorNames& names) {
  const int64_t size = mixer.shape.head_size, queries = mixer.shape.query_width();
  const int64_t pairs = mixer.rope.value_or(RopeSpec()).rotated_size / 2;
  const auto of_key = [=](int64_t row) {
    const int64_t at = row % size;
    if (at < pairs || at >= size / 2 + pairs) return row;
    return at < size / 2 ? row + pairs : row - size / 2 + pairs;
  };
  const auto of_query = [=](int64_t row) {
    const int64_t before = row % queries / size * size;
    return row < queries ? before + size + row : before + of_key(row - queries);
  };
  const Range keys = Range{0, mixer.shape.kv_width()}.shifted(2 * queries);
  names.linear({"attention.qkv", "self_attn.q_proj", {"attn_q"}}, {0, 2 * queries}, of_query);
  names.linear({"attention.qkv", "self_attn.k_proj", {"attn_k"}}, keys, of_key);
  names.linear({"attention.qkv", "self_attn.v_proj", {"attn_v"}}, keys.shifted(keys.count()));
  names.linear({"attention.out", "self_attn.o_proj", {"attn_output"}});
  names.tensor({"attention.query_norm.gain", "self_attn.q_norm.weight", {"attn_q_norm.weight"}})
      ->layout = {of_key};
  names.tensor({"attention.key_norm.gain", "self_attn.k_norm.weight", {"attn_k_norm.weight"}})
      ->layout = {of_key};
}

void name_delta_net(const DeltaShape& shape, TensorNames& names) {
  const Range betas = Range{0, shape.value_heads}.shifted(shape.gates_at());
  names.linear({"attention.in", "linear_attn.in_proj_qkv", {"attn_qkv"}}, {0, shape.channels()});
  names.linear({"attention.in", "linear_attn.in_proj_z", {"attn_gate"}},
               {shape.channels(), betas.first});
  names.linear({"attention.in", "linear_attn.in_proj_b", {"ssm_beta"}}, betas);
  names.linear({"attention.in", "linear_attn.in_proj_a", {"ssm_alpha"}},
               betas.shifted(betas.count()));
  StoredTensor& taps =
      *names.tensor({"attention.taps", "linear_attn.conv1d.weight", {"ssm_conv1d.weight"}});
  taps.shape = {shape.channels(), 1, shape.taps};
  taps.layout = {
      [=](int64_t i) { return i % shape.channels() * shape.taps + i / shape.channels(); }};
  names.tensor({"attention.log_rate", "linear_attn.A_log", {"ssm_a"}});
  names.tensor({"attention.step_bias", "linear_attn.dt_bias", {"ssm_dt.bias"}});
  names.norm({"attention.norm", "linear_attn.norm", {"ssm_norm"}});
  names.linear({"attention.out", "linear_attn.out_proj", {"ssm_out"}});
}

void name_shared_and_routed_experts(const ExpertsSpec& experts, int64_t hidden,
                                    TensorNames& names) {
  names.tensor({"experts.router.weight", "mlp.gate.weight", {"ffn_gate_inp.weight"}});
  name_experts(experts, "mlp.experts", names);
  names.linear({"mlp.up", "mlp.shared_expert.gate_proj", {"ffn_gate_shexp"}}, {0, hidden});
  names.linear({"mlp.up", "mlp.shared_expert.up_proj", {"ffn_up_shexp"}}, {hidden, 2 * hidden});
  names.linear({"mlp.down", "mlp.shared_expert.down_proj", {"ffn_down_shexp"}});
  names.linear({"mlp_gate", "mlp.shared_expert_gate", {"ffn_gate_inp_shexp"}});
}

void name_qwen3_5_tensors(const DecoderSpec& spec, TensorNames& names) {
  // transformers saves even a text model under this name.
  (spec.family->text_module.empty() ? names.older_prefix : names.prefix) = "model.language_model.";
  names.vocabulary("embed_tokens");
  for (int64_t i = 0; i < spec.depth(); ++i) {
    const LayerSpec& layer = spec.layers[i];
    const int64_t hidden = layer.feed_forward.hidden;
    names.enter_layer("layers", i);
    names.norm({"attention_norm", "input_layernorm", {"attn_norm"}});
    layer.delta_net ? name_delta_net(*layer.delta_net, names)
                    : name_gated_attention(layer.mixer, names);
    names.norm({"mlp_norm", "post_attention_layernorm", {"post_attention_norm"}});
    layer.experts ? name_shared_and_routed_experts(*layer.experts, hidden, names)
                  : name_llama_mlp(hidden, names);
  }
  names.leave_layers();
  names.norm({"norm", "norm", {"output_norm"}});
}

/// llama.cpp deals the value heads out to the key heads in turn, and keeps -exp(A_log).
void convert_delta_net(const DeltaShape& shape, int64_t width, const std::string& tensor,
                       std::vector<float>& values) {
  const auto is = [&](const char* name) { return tensor.find(name) != std::string::npos; };
  // From element `first` on, there are runs of all the heads, each of `size` elements.
  const auto deal = [&](int64_t first, int64_t size) {
    const std::vector<float> before = values;
    for (int64_t i = 0; first + i * size < std::ssize(values); ++i) {
      const int64_t head = i % shape.value_heads;
      const int64_t from =
          i - head + head % shape.key_heads * shape.group() + head / shape.key_heads;
      std::copy_n(&before[first + from * size], size, &values[first + i * size]);
    }
  };
  if (is(".attn_qkv.")) deal(2 * shape.key_width() * width, shape.value_size * width);
  if (is(".attn_gate.")) deal(0, shape.value_size * width);
  if (is(".ssm_beta.") || is(".ssm_alpha.")) deal(0, width);
  if (is(".ssm_conv1d.")) deal(2 * shape.key_width() * shape.taps, shape.value_size * shape.taps);
  if (is(".ssm_out.")) deal(0, shape.value_size);
  if (is(".ssm_dt.") || tensor.ends_with(".ssm_a")) deal(0, 1);
  if (!tensor.ends_with(".ssm_a")) return;
  for (float& rate : values) rate = -std::exp(rate);
}

GgufNetwork qwen3_5_network(const DecoderSpec& spec) {
  const auto count = [](int64_t n) { return static_cast<uint32_t>(n); };
  const DeltaShape shape = spec.layers[0].delta_net.value_or(DeltaShape());
  const AttentionSpec& mixer = spec.layers[0].mixer;
  const RopeSpec rope = mixer.rope.value_or(RopeSpec());
  const int64_t interval = spec.attention_interval();
  const char* lacks = interval < 2                                ? "other layer_types"
                      : mixer.out_bias                            ? "attention_bias"
                      : shape.key_size != shape.value_size        ? "linear heads of two sizes"
                      : rope.scaling == RopeSpec::Scaling::llama3 ? "llama3 rotary scaling"
                                                                  : nullptr;
  if (lacks != nullptr)
    refuse("llama.cpp's qwen35 cannot have {}; export this model as a folder", lacks);
  const auto pairs = static_cast<int32_t>(rope.rotated_size / 2);
  GgufNetwork network{.name = spec.experts() != nullptr ? "qwen35moe" : "qwen35",
                      .keys = {{"ssm.conv_kernel", count(shape.taps)},
                               {"ssm.state_size", count(shape.key_size)},
                               {"ssm.group_count", count(shape.key_heads)},
                               {"ssm.time_step_rank", count(shape.value_heads)},
                               {"ssm.inner_size", count(shape.value_width())},
                               {"full_attention_interval", count(interval)},
                               {"rope.dimension_count", count(rope.rotated_size)},
                               {"rope.dimension_sections",
                                std::vector{(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0}}},
                      .convert = std::bind_front(convert_delta_net, shape, spec.width)};
  if (spec.experts() == nullptr) return network;
  network.keys["expert_shared_feed_forward_length"] = count(spec.layers[0].feed_forward.hidden);
  return with_experts(std::move(network), spec);
}

/// The delta net has a value head for each attention head, and of the same size.
std::string new_qwen3_5(const ShapeConfig& shape) {
  const int64_t interval = shape.attention_interval.value_or(4), size = shape.head_size();
  if (interval < 1 || interval > shape.n_layer)
    refuse("attention_interval is {}; set it between 1 and n_layer ({})", interval, shape.n_layer);
  if (size % 8 != 0 || size > DeltaShape::kLargestHead)
    refuse("qwen3_5's heads are {} wide; make that a multiple of 8, up to {}", size,
           DeltaShape::kLargestHead);
  JsonValue config = new_llama_keys(shape);
  config.erase("mlp_bias");
  config.update({{"rms_norm_eps", 1e-6},
                 {"partial_rotary_factor", 0.25},
                 {"full_attention_interval", interval},
                 {"linear_num_key_heads", shape.n_head},
                 {"linear_num_value_heads", shape.n_head},
                 {"linear_key_head_dim", size},
                 {"linear_value_head_dim", size},
                 {"linear_conv_kernel_dim", 4}});
  return json_text(config);
}

Family qwen3_5_family(std::string_view name, std::string_view architecture) {
  const bool is_sparse = name.starts_with("qwen3_5_moe"), is_text = name.ends_with("_text");
  return {.name = name,
          .architecture = architecture,
          .read = is_sparse ? read_sparse : read_dense,
          .name_tensors = name_qwen3_5_tensors,
          .gguf = qwen3_5_network,
          .new_config = is_text && !is_sparse ? new_qwen3_5 : nullptr,
          .own_keys = {"attention_interval"},
          .text_module = is_text ? "" : "language_model"};
}

}  // namespace

extern const Family kQwen35Text = qwen3_5_family("qwen3_5_text", "Qwen3_5ForCausalLM");
extern const Family kQwen35 = qwen3_5_family("qwen3_5", "Qwen3_5ForConditionalGeneration");
extern const Family kQwen35MoeText = qwen3_5_family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM");
extern const Family kQwen35Moe =
    qwen3_5_family("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration");

}  // namespace backspool
