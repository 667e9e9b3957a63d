// Mistral: Llama whose layers may all attend through a window.
#include "models/families/llama.h"

namespace backspool {
namespace {

void read_mistral(const Json& config, DecoderSpec& spec) {
  read_llama_shape(config, spec, {.context = 131072, .kv_heads = 8});
  read_llama_rope(config, spec);
  require_full_attention(config);
  if (config["layer_types"]) return;
  const int64_t window = size_in(config["sliding_window"], config.has("sliding_window") ? 0 : 4096);
  for (LayerSpec& layer : spec.layers) layer.mixer.shape.window = window;
}

}  // namespace

extern const Family kMistral{
    .name = "mistral",
    .architecture = "MistralForCausalLM",
    .read = read_mistral,
    .name_tensors = name_llama_tensors,
    .gguf = llama_network,
    .tokenizer = {.is_imposed = true},
};

}  // namespace backspool
