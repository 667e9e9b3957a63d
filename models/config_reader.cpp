// Reads what every family's config.json has, and leaves the network to the family.
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "framework/core/reporting.h"
#include "framework/io/text.h"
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

/// A quantised model is published under its original's name, with the form after it. Empty if this
/// one's folder is not named so.
std::string original_name(const fs::path& config_file) {
  std::string name = config_file.parent_path().filename();
  for (const std::string folder : config_file) {  // The hub's cache has models--OWNER--NAME.
    if (folder.starts_with("models--")) name = folder.substr(folder.rfind("--") + 2);
  }
  constexpr std::array kForms = {"-awq",   "-gptq", "-bnb",  "-unsloth", "-fp8",      "-int4",
                                 "-int8",  "-4bit", "-8bit", "-w4a16",   "-w8a8",     "-nvfp4",
                                 "-mxfp4", "-mlx",  "-exl",  "-hqq",     "-quantized"};
  size_t end = std::string::npos;
  for (const char* form : kForms) end = std::min(end, lowered(name).find(form));
  return end == std::string::npos ? "" : name.substr(0, end);
}

void refuse_unread_quantization(const Json& config, const Family& family) {
  const Json form = config[config["quantization_config"] ? "quantization_config" : "quantization"];
  if (!form) return;
  const std::string method = form.is_object() ? form["quant_method"].string("") : "";
  if (method == "fp8" && form["weight_block_size"]) return;
  if (method == "mxfp4" && family.reads_mxfp4) return;
  const std::string original = original_name(config.place());
  (form.is_object() && form["quant_method"] ? form["quant_method"] : form)
      .refuse_value(fmt::format(
          "of quantised weights, only FP8 in blocks and gpt-oss's MXFP4 are read; use the model "
          "that this was made from{}, "
          "and quantise it with --weights q8_0 or q4_0",
          original.empty() ? "" : ", usually named " + excerpt(original)));
}

void refuse_other_models(const Json& config, const Family& family) {
  refuse_unread_quantization(config, family);
  refuse_if(static_cast<bool>(config["configuration_files"]), config["configuration_files"]);
  refuse_if(!config["pruned_heads"].members().empty(), config["pruned_heads"]);
  refuse_if(!family.reads_per_layer_config && !config["per_layer_config"].members().empty(),
            config["per_layer_config"]);
  refuse_if(config["transformers_weights"].string("model.safetensors") != "model.safetensors",
            config["transformers_weights"]);
  refuse_if(config["is_encoder_decoder"].boolean(false), config["is_encoder_decoder"]);
  refuse_if(!config["is_causal"].boolean(true), config["is_causal"]);
  for (const Json& name : config["architectures"].items()) {
    const std::string text = name.string();
    refuse_if(text.find("For") != std::string::npos && !text.ends_with("ForCausalLM") &&
                  text != family.architecture,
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

/// An id that is left out stays the family's, and one that is null is none.
void read_ends(const Json& config, DecoderSpec& spec) {
  if (config.has("eos_token_id")) spec.eos_tokens = token_ids_in(config["eos_token_id"]);
  if (config.has("bos_token_id"))
    spec.bos_token = static_cast<int32_t>(config["bos_token_id"].integer(-1, INT32_MAX, -1));
}

void read_padding(const Json& config, DecoderSpec& spec) {
  if (config.has("pad_token_id")) spec.pad_token.reset();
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
  const Json text = spec.family->text_config(config);
  for (const Json& part : {text, config}) {
    refuse_other_models(part, *spec.family);
    read_stored_type(part, spec);
  }
  spec.family->read(text, spec);
  spec.context = context_with_yarn(spec);
  double rows = 0;
  for (const LayerSpec& layer : spec.layers) rows += static_cast<double>(layer.rows());
  if (rows * static_cast<double>(spec.width) > 1e15)
    config["model_type"].refuse_value("its shape passes the limit of 1e15 parameters");
  spec.tie_embeddings = config["tie_word_embeddings"].boolean(spec.tie_embeddings);
  for (const Json& part : {text, config}) read_ends(part, spec);
  read_padding(text, spec);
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
