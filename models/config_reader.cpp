// Reads config.json as transformers 4 and 5 write it. A missing key has transformers' default.
#include <algorithm>
#include <cmath>

#include "framework/core/error.h"
#include "models/hugging_face.h"

namespace backspool {
namespace {

int64_t size_in(const Json& value, std::optional<int64_t> fallback = {}) {
  return value.integer(1, DecoderSpec::kMaxSize, fallback);
}

double positive_in(const Json& value, std::optional<double> fallback = {}) {
  const double number = value.number(fallback);
  if (!(number > 0 && number < 1e30)) value.refuse_value("it must be a positive number");
  return number;
}

void refuse_if(bool is_unsupported, const Json& value) {
  if (is_unsupported) value.refuse_value("that is not supported");
}

void read_gpt2(const Json& config, DecoderSpec& spec) {
  // The other families' names for these sizes win over GPT-2's own.
  const auto either = [&](const char* common, const char* own) {
    return config[config[common] ? common : own];
  };
  spec.vocab_size = size_in(config["vocab_size"], 50257);
  spec.context = size_in(either("max_position_embeddings", "n_positions"), 1024);
  spec.layers = either("num_hidden_layers", "n_layer").integer(1, DecoderSpec::kMaxLayers, 12);
  spec.width = size_in(either("hidden_size", "n_embd"), 768);
  spec.hidden = size_in(config["n_inner"], 4 * spec.width);
  const Json head_count = either("num_attention_heads", "n_head");
  const int64_t heads = size_in(head_count, 12);
  if (spec.width % heads != 0) head_count.refuse_value("it must divide n_embd");
  spec.attention = {heads, heads, spec.width / heads};
  spec.norm_eps = static_cast<float>(positive_in(config["layer_norm_epsilon"], 1e-5));
  const std::string activation = config["activation_function"].string("gelu_new");
  if (activation == "gelu") {
    spec.activation = Activation::gelu_erf;
  } else {
    refuse_if(
        activation != "gelu_new" && activation != "gelu_pytorch_tanh" && activation != "gelu_fast",
        config["activation_function"]);
  }
  refuse_if(!config["scale_attn_weights"].boolean(true), config["scale_attn_weights"]);
  for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) {
    refuse_if(config[key].boolean(false), config[key]);
  }
  spec.qkv_bias = spec.out_bias = spec.mlp_bias = spec.norm_bias =
      config["backspool_bias"].boolean(true);
}

void read_rope(const Json& config, DecoderSpec& spec) {
  const Json rope =
      config[config["rope_scaling"].members().empty() ? "rope_parameters" : "rope_scaling"];
  spec.rope_theta =
      positive_in(rope["rope_theta"] ? rope["rope_theta"] : config["rope_theta"], 10000);
  for (const Json& part : {config["partial_rotary_factor"], rope["partial_rotary_factor"]}) {
    refuse_if(part.number(1) != 1, part);
  }
  for (const auto& [key, value] : rope.members()) refuse_if(value.is_object(), value);
  const Json type = rope["rope_type"] ? rope["rope_type"] : rope["type"];
  const std::string kind = type.string("default");
  if (kind == "default") return;
  if (kind != "linear" && kind != "llama3")
    type.refuse_value("only linear and llama3 scaling are supported");
  RopeScaling& scaling = spec.rope_scaling;
  scaling = {RopeScaling::Kind::linear, positive_in(rope["factor"])};
  if (kind == "linear") return;
  constexpr const char* kOriginal = "original_max_position_embeddings";
  scaling = {RopeScaling::Kind::llama3, scaling.factor, positive_in(rope["low_freq_factor"]),
             positive_in(rope["high_freq_factor"]),
             size_in((config[kOriginal] ? config : rope)[kOriginal], spec.context)};
  if (scaling.high_freq_factor <= scaling.low_freq_factor) {
    rope["high_freq_factor"].refuse_value("it must be above low_freq_factor");
  }
}

void read_window(const Json& config, DecoderSpec& spec) {
  const bool is_qwen = spec.family.starts_with("qwen");
  if (is_qwen ? !config["use_sliding_window"].boolean(false) : spec.family != "mistral") return;
  if (!is_qwen && config["layer_types"]) return;  // They are all full_attention.
  spec.attention.window =
      size_in(config["sliding_window"], config.has("sliding_window") ? 0 : 4096);
  if (!is_qwen) return;
  const std::vector<Json> types = config["layer_types"].items();
  if (!types.empty() && std::ssize(types) != spec.layers)
    config["layer_types"].refuse_value("it needs one for each layer");
  const int64_t first = config["max_window_layers"].integer(0, INT32_MAX, 28);
  for (int64_t i = 0; i < spec.layers; ++i) {
    spec.windowed_layers.push_back(types.empty() ? i >= first
                                                 : types[i].string() == "sliding_attention");
  }
}

void read_rotary_family(const Json& config, DecoderSpec& spec) {
  const std::string& family = spec.family;
  spec.vocab_size = size_in(config["vocab_size"]);
  spec.context = size_in(config["max_position_embeddings"], family == "llama"     ? 2048
                                                            : family == "mistral" ? 131072
                                                                                  : 32768);
  spec.layers = config["num_hidden_layers"].integer(1, DecoderSpec::kMaxLayers);
  spec.width = size_in(config["hidden_size"]);
  spec.hidden = size_in(config["intermediate_size"]);
  AttentionShape& shape = spec.attention;
  shape.heads = size_in(config["num_attention_heads"]);
  const bool has_default = family == "mistral" && !config.has("num_key_value_heads");
  shape.kv_heads = size_in(config["num_key_value_heads"], has_default ? 8 : shape.heads);
  shape.head_size = size_in(config["head_dim"], family == "qwen3" ? 128 : spec.width / shape.heads);
  if (shape.heads % shape.kv_heads != 0)
    config["num_key_value_heads"].refuse_value("it must divide num_attention_heads");
  if (shape.head_size == 0 || shape.head_size % 2 != 0 ||
      shape.query_width() > DecoderSpec::kMaxSize) {
    config["head_dim"].refuse_value("heads need an even size, and at most 2^24 elements together");
  }
  spec.norm = NormKind::rms;
  spec.norm_eps = static_cast<float>(positive_in(config["rms_norm_eps"], 1e-6));
  spec.activation = Activation::swiglu;
  const std::string activation = config["hidden_act"].string("silu");
  refuse_if(activation != "silu" && activation != "swish", config["hidden_act"]);
  spec.learned_positions = false;
  spec.qk_norm = family == "qwen3";
  spec.out_bias =
      (family == "llama" || family == "qwen3") && config["attention_bias"].boolean(false);
  spec.qkv_bias = spec.out_bias || family == "qwen2";
  spec.mlp_bias = family == "llama" && config["mlp_bias"].boolean(false);
  refuse_if(config["rope_interleaved"].boolean(false), config["rope_interleaved"]);
  for (const Json& type : config["layer_types"].items()) {
    refuse_if(type.string() != "full_attention" &&
                  (type.string() != "sliding_attention" || !family.starts_with("qwen")),
              type);
  }
  read_rope(config, spec);
  read_window(config, spec);
}

}  // namespace

DecoderSpec spec_from_config(const Json& config) {
  DecoderSpec spec{.family = config["model_type"].string()};
  const std::array families = {"gpt2", "llama", "mistral", "qwen2", "qwen3"};
  if (std::ranges::find(families, spec.family) == families.end()) {
    config["model_type"].refuse_value("only gpt2, llama, mistral, qwen2 and qwen3 are supported");
  }
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    for (const Json& claimed : {config["dtype"], config["torch_dtype"]}) {
      if (claimed.is_string() && claimed.string() == name_of(dtype)) spec.stored = dtype;
    }
  }
  for (const char* key : {"quantization_config", "configuration_files"})
    refuse_if(static_cast<bool>(config[key]), config[key]);
  for (const char* key : {"pruned_heads", "per_layer_config"})
    refuse_if(!config[key].members().empty(), config[key]);
  refuse_if(config["transformers_weights"].string("model.safetensors") != "model.safetensors",
            config["transformers_weights"]);
  refuse_if(config["is_encoder_decoder"].boolean(false), config["is_encoder_decoder"]);
  refuse_if(!config["is_causal"].boolean(true), config["is_causal"]);
  for (const Json& name : config["architectures"].items()) {
    refuse_if(
        name.string().find("For") != std::string::npos && !name.string().ends_with("ForCausalLM"),
        name);
  }
  if (spec.family == "gpt2") {
    read_gpt2(config, spec);
  } else {
    read_rotary_family(config, spec);
  }
  if (static_cast<double>(spec.layers * spec.width) *
          static_cast<double>(spec.hidden + spec.attention.qkv_width()) >
      1e15) {
    config["model_type"].refuse_value("its shape passes the limit of 1e15 parameters");
  }
  spec.tie_embeddings = config["tie_word_embeddings"].boolean(spec.family == "gpt2");
  spec.eos_tokens = token_ids_in(config["eos_token_id"]);
  spec.bos_token = static_cast<int32_t>(config["bos_token_id"].integer(-1, INT32_MAX, -1));
  if (const Json pad = config["pad_token_id"])
    spec.pad_token = static_cast<int32_t>(pad.integer(INT32_MIN, INT32_MAX));
  return spec;
}

std::vector<int32_t> token_ids_in(const Json& value) {
  std::vector<int32_t> ids;
  for (const Json& id : value.is_array() || !value ? value.items() : std::vector{value}) {
    ids.push_back(static_cast<int32_t>(id.integer(-1, INT32_MAX)));
  }
  return ids;
}

}  // namespace backspool
