// gpt-oss: experts with biases and a clamped activation, attention with sinks, a short window in
// every other layer, and YaRN. Its experts are published in MXFP4.
#include "framework/core/reporting.h"
#include "models/families/experts.h"

namespace backspool {
namespace {

constexpr LlamaDefaults kGptOssDefaults{.context = 131072,
                                        .vocab_size = 201088,
                                        .depth = 36,
                                        .width = 2880,
                                        .hidden = 2880,
                                        .heads = 64,
                                        .kv_heads = 8,
                                        .head_size = 64,
                                        .eps = 1e-5};

RopeSpec gpt_oss_rope_in(const Json& config, int64_t context) {
  constexpr double kTheta = 150000;
  if (config["rope_scaling"] || config["rope_parameters"])
    return shared_rope_in(config, context, kTheta);
  return {.theta = positive_in(config["rope_theta"], kTheta),
          .scaling = RopeSpec::Scaling::yarn,
          .factor = 32,
          .original_context = 4096,
          .truncates = false,
          .attention_factor = yarn_attention_factor(32)};
}

void read_gpt_oss(const Json& config, DecoderSpec& spec) {
  read_llama_shape(config, spec, kGptOssDefaults);
  refuse_if(config["swiglu_limit"].number(kSwigluLimit) != kSwigluLimit, config["swiglu_limit"]);
  const Json method = config["quantization_config"]["quant_method"];
  const ExpertsSpec experts =
      experts_in(expert_count_in(config), config["num_experts_per_tok"],
                 {.count = 128,
                  .used = 4,
                  .each = {spec.layers[0].feed_forward.hidden, Activation::clamped_swiglu, true},
                  .normalizes = true,
                  .is_mxfp4 = method.string("") == "mxfp4"});
  if (experts.is_mxfp4) {
    if (spec.width % kBlockWidth != 0 || experts.each.hidden % kBlockWidth != 0)
      method.refuse_value("it needs sizes that are multiples of 32");
    spec.stored = DType::bfloat16;
  }
  const std::vector<bool> listed = windowed_layers_in(config["layer_types"], spec.depth());
  for (int64_t i = 0; i < spec.depth(); ++i) {
    AttentionSpec& mixer = spec.layers[i].mixer;
    if (listed.empty() ? i % 2 == 0 : listed[i])
      mixer.shape.window = size_in(config["sliding_window"], 128);
    mixer.rope = gpt_oss_rope_in(config, spec.context);
    mixer.qkv_bias = mixer.out_bias = config["attention_bias"].boolean(true);
    mixer.has_sinks = true;
    spec.layers[i].experts = experts;
  }
}

/// Floats are stored as [experts, inputs, outputs], and MXFP4 with the outputs first. In both, and
/// in the bias, the `fused` matrices' outputs take turns.
void name_stack(const std::string& ours, const std::string& theirs,
                const std::vector<std::string>& fused, TensorNames& names) {
  const auto add = [&](const char* ending, const char* their_ending) -> StoredTensor& {
    std::vector<std::string> gguf = fused;
    for (std::string& name : gguf) name += ending;
    return *names.tensor({ours + ending, theirs + their_ending, gguf});
  };
  StoredTensor& weight = add(".weight", "");
  const int64_t experts = weight.groups(), inputs = weight.width();
  const int64_t outputs = weight.height() / experts, parts = std::ssize(fused);
  const auto in_turns = [=](int64_t row) {
    const int64_t within = row % outputs, each = outputs / parts;
    return row - within + within % each * parts + within / each;
  };
  StoredTensor blocks{weight.name + "_blocks",
                      {experts, outputs, inputs},
                      weight.parameter,
                      0,
                      FileLayout::of_rows(in_turns, inputs)};
  weight.shape = {experts, inputs, outputs};
  weight.layout = FileLayout::transposed(outputs, inputs);
  weight.layout.start = [=, start = weight.layout.start](int64_t r) { return start(in_turns(r)); };
  weight.other_form = [blocks] { return std::vector{blocks}; };
  StoredTensor& bias = add(".bias", "_bias");
  bias.shape = {experts, outputs};
  bias.layout = {in_turns};
}

void name_gpt_oss_tensors(const DecoderSpec& spec, TensorNames& names) {
  names.vocabulary("embed_tokens");
  for (int64_t i = 0; i < spec.depth(); ++i) {
    names.enter_layer("layers", i);
    name_llama_attention(spec.layers[i].mixer, names);
    names.tensor({"attention.sinks", "self_attn.sinks", {"attn_sinks.weight"}});
    names.norm({"mlp_norm", "post_attention_layernorm", {"post_attention_norm"}});
    names.tensor({"experts.router.weight", "mlp.router.weight", {"ffn_gate_inp.weight"}});
    names.tensor({"experts.router.bias", "mlp.router.bias", {"ffn_gate_inp.bias"}});
    name_stack("experts.up", "mlp.experts.gate_up_proj", {"ffn_gate_exps", "ffn_up_exps"}, names);
    name_stack("experts.down", "mlp.experts.down_proj", {"ffn_down_exps"}, names);
  }
  names.leave_layers();
  names.norm({"norm", "norm", {"output_norm"}});
}

GgufNetwork gpt_oss_network(const DecoderSpec& spec) {
  const int64_t window = spec.layers[0].mixer.shape.window;
  for (int64_t i = 0; i < spec.depth(); ++i) {
    const AttentionSpec& mixer = spec.layers[i].mixer;
    const char* lacks = !mixer.out_bias                            ? "attention_bias false"
                        : (mixer.shape.window > 0) != (i % 2 == 0) ? "other layer_types"
                        : spec.tie_embeddings                      ? "tied embeddings"
                                                                   : nullptr;
    if (lacks != nullptr)
      refuse("llama.cpp's gpt-oss cannot have {}; export this model as a folder", lacks);
  }
  return with_experts(
      {.name = "gpt-oss",
       .keys = {{"attention.sliding_window", static_cast<uint32_t>(window)}},
       .has_window = true,
       .truncates_yarn = true,
       .printed_tokens = {"<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"},
       .ollama_has_own_template = true},
      spec);
}

}  // namespace

extern const Family kGptOss{
    .name = "gpt_oss",
    .architecture = "GptOssForCausalLM",
    .read = read_gpt_oss,
    .name_tensors = name_gpt_oss_tensors,
    .gguf = gpt_oss_network,
    .overflows_float16 = true,
    .reads_mxfp4 = true,
};

}  // namespace backspool
