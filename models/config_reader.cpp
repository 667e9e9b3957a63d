// Reads what every family's config.json has, and leaves the network to the family.
#include <fmt/ranges.h>

#include <algorithm>

#include "models/families/config_keys.h"
#include "models/families/family.h"
#include "models/hugging_face.h"

namespace backspool {
namespace {

const Family& family_in(const Json& type) {
  if (const Family* family = find_family(type.string())) return *family;
  std::vector<std::string_view> names;
  for (const Family* family : all_families()) names.push_back(family->name);
  type.refuse_value(fmt::format("only these are supported: {}", fmt::join(names, ", ")));
}

void refuse_other_models(const Json& config) {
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
}

void read_stored_type(const Json& config, DecoderSpec& spec) {
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    for (const Json& claimed : {config["dtype"], config["torch_dtype"]}) {
      if (claimed.is_string() && claimed.string() == name_of(dtype)) spec.stored = dtype;
    }
  }
}

void read_special_tokens(const Json& config, DecoderSpec& spec) {
  spec.eos_tokens = token_ids_in(config["eos_token_id"]);
  spec.bos_token = static_cast<int32_t>(config["bos_token_id"].integer(-1, INT32_MAX, -1));
  if (const Json pad = config["pad_token_id"])
    spec.pad_token = static_cast<int32_t>(pad.integer(INT32_MIN, INT32_MAX));
}

/// Model cards say to add YaRN to a config, and to leave `max_position_embeddings` as it is.
int64_t context_with_yarn(const DecoderSpec& spec) {
  auto context = static_cast<double>(spec.context);
  for (const LayerSpec& layer : spec.layers) {
    const std::optional<RopeSpec>& rope = layer.mixer.rope;
    if (rope && rope->scaling == RopeSpec::Scaling::yarn)
      context = std::max(context, rope->factor * static_cast<double>(rope->original_context));
  }
  return static_cast<int64_t>(std::min<double>(context, DecoderSpec::kMaxSize));
}

}  // namespace

DecoderSpec spec_from_config(const Json& config) {
  DecoderSpec spec{.family = &family_in(config["model_type"]), .config = config};
  refuse_other_models(config);
  read_stored_type(config, spec);
  spec.family->read(config, spec);
  spec.context = context_with_yarn(spec);
  double rows = 0;
  for (const LayerSpec& layer : spec.layers)
    rows += static_cast<double>(layer.feed_forward.hidden + layer.mixer.shape.qkv_width());
  if (rows * static_cast<double>(spec.width) > 1e15)
    config["model_type"].refuse_value("its shape passes the limit of 1e15 parameters");
  spec.tie_embeddings = config["tie_word_embeddings"].boolean(spec.tie_embeddings);
  read_special_tokens(config, spec);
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
