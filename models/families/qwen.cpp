// Qwen2 is Llama with biases on its queries, keys and values. Qwen3 normalises each query and key
// head instead. In both, some layers may attend through a window.
#include "framework/core/error.h"
#include "models/families/llama.h"
#include "models/shape_config.h"

namespace backspool {
namespace {

void read_qwen_windows(const Json& config, DecoderSpec& spec) {
  const std::vector<bool> listed = windowed_layers_in(config["layer_types"], spec.depth());
  if (!config["use_sliding_window"].boolean(false)) return;
  const int64_t window = size_in(config["sliding_window"], config.has("sliding_window") ? 0 : 4096);
  const int64_t first = config["max_window_layers"].integer(0, INT32_MAX, 28);
  for (int64_t i = 0; i < spec.depth(); ++i) {
    if (listed.empty() ? i >= first : listed[i]) spec.layers[i].mixer.shape.window = window;
  }
}

void read_qwen2(const Json& config, DecoderSpec& spec) {
  read_llama_shape(config, spec, {.context = 32768});
  read_llama_rope(config, spec);
  read_qwen_windows(config, spec);
  for (LayerSpec& layer : spec.layers) layer.mixer.qkv_bias = true;
}

void read_qwen3(const Json& config, DecoderSpec& spec) {
  read_llama_shape(config, spec, {.context = 32768, .head_size = 128});
  read_llama_rope(config, spec);
  read_qwen_windows(config, spec);
  for (LayerSpec& layer : spec.layers) {
    layer.mixer.qk_norm = true;
    layer.mixer.qkv_bias = layer.mixer.out_bias = config["attention_bias"].boolean(false);
  }
}

bool is_scaled_as_llama3(const AttentionSpec& mixer) {
  return mixer.rope && mixer.rope->scaling == RopeSpec::Scaling::llama3;
}

GgufNetwork qwen2_network(const DecoderSpec& spec) {
  const AttentionSpec& mixer = spec.layers[0].mixer;
  const bool is_usual = !is_scaled_as_llama3(mixer) && mixer.shape.query_width() == spec.width;
  return is_usual ? GgufNetwork{"qwen2"} : llama_network(spec);
}

GgufNetwork qwen3_network(const DecoderSpec& spec) {
  const AttentionSpec& mixer = spec.layers[0].mixer;
  if (mixer.out_bias || is_scaled_as_llama3(mixer)) {
    refuse("llama.cpp's qwen3 has no {}, which this model has; export it as a folder",
           is_scaled_as_llama3(mixer) ? "llama3 rotary scaling" : "attention_bias");
  }
  return {.name = "qwen3", .ollama_splitter = "qwen2", .ollama_penalizes = false};
}

std::string new_qwen3(const ShapeConfig& shape) {
  JsonValue config = new_llama_keys(shape);
  config.update({{"rms_norm_eps", 1e-6},
                 {"mlp_bias", false},
                 {"sliding_window", nullptr},
                 {"use_sliding_window", false}});
  return json_text(config);
}

}  // namespace

extern const Family kQwen2{
    .name = "qwen2",
    .architecture = "Qwen2ForCausalLM",
    .read = read_qwen2,
    .name_tensors = name_llama_tensors,
    .gguf = qwen2_network,
    .tokenizer = {.name = "Qwen2Tokenizer", .is_imposed = true},
};

extern const Family kQwen3{
    .name = "qwen3",
    .architecture = "Qwen3ForCausalLM",
    .read = read_qwen3,
    .name_tensors = name_llama_tensors,
    .gguf = qwen3_network,
    .new_config = new_qwen3,
    .tokenizer = {"Qwen2Tokenizer"},
};

}  // namespace backspool
