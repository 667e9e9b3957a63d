// Writes back the config.json that a model came with, and changes in it only what a run can change.
#include "framework/io/json_writer.h"
#include "models/families/family.h"
#include "models/hugging_face.h"

namespace backspool {
namespace {

/// A scaling that does not name its original context takes the model's, which is about to grow.
void pin_original_context(JsonValue& rope, int64_t context) {
  constexpr const char* kKey = "original_max_position_embeddings";
  if (!rope.is_object()) return;
  for (JsonValue& of_a_layer_type : rope) pin_original_context(of_a_layer_type, context);
  const JsonValue type = rope.value("rope_type", rope.value("type", JsonValue()));
  if ((type == "llama3" || type == "yarn") && rope[kKey].is_null()) rope[kKey] = context;
}

void write_context(const DecoderSpec& spec, const DecoderSpec& before, JsonValue& config) {
  for (const LayerSpec& layer : before.layers) {
    for (const char* key : {"rope_scaling", "rope_parameters"}) {
      if (layer.mixer.rope && layer.mixer.rope->original_context > 0 && config.contains(key))
        pin_original_context(config[key], layer.mixer.rope->original_context);
    }
  }
  config["max_position_embeddings"] = spec.context;
}

/// transformers 4 does not read `rope_parameters`, and would take its defaults without a word.
void add_older_rope_keys(JsonValue& config) {
  JsonValue rope = config.value("rope_parameters", JsonValue());
  if (!rope.is_object() || !config.value("rope_scaling", JsonValue()).empty()) return;
  if (rope.value("rope_theta", JsonValue()).is_number()) config["rope_theta"] = rope["rope_theta"];
  rope.erase("rope_theta");
  if (rope.contains("factor")) config["rope_scaling"] = rope;
}

void write_text_model(const DecoderSpec& spec, const DecoderSpec& before, DType dtype,
                      JsonValue& config) {
  for (const std::string_view key : spec.family->vocabulary_keys) {
    if (spec.vocab_size != before.vocab_size) config[std::string(key)] = spec.vocab_size;
  }
  if (spec.context != before.context) write_context(spec, before, config);
  if (spec.tie_embeddings != before.tie_embeddings)
    config["tie_word_embeddings"] = spec.tie_embeddings;
  for (const std::string_view key : spec.family->dropout_keys) {
    if (spec.dropout > 0) config[std::string(key)] = decimal(spec.dropout);
  }
  for (const char* key : {"torch_dtype", "dtype"}) {
    if (config.contains(key)) config[key] = name_of(dtype);
  }
  add_older_rope_keys(config);
}

void write_special_tokens(const DecoderSpec& spec, const DecoderSpec& before, JsonValue& config) {
  const auto id = [](int32_t token) { return token >= 0 ? JsonValue(token) : JsonValue(); };
  const std::vector<int32_t>& ends = spec.eos_tokens;
  if (spec.bos_token != before.bos_token) config["bos_token_id"] = id(spec.bos_token);
  if (ends != before.eos_tokens)
    config["eos_token_id"] = ends.size() > 1 ? JsonValue(ends) : id(ends.empty() ? -1 : ends[0]);
}

}  // namespace

std::string config_json(const DecoderSpec& spec, DType dtype) {
  const DecoderSpec before = spec_from_config(spec.config);
  JsonValue config = JsonValue::parse(spec.config.source());
  // These tell of the folder that it came from: its place, its code and its form of weights.
  for (const char* key : {"_name_or_path", "auto_map", "quantization_config"}) config.erase(key);
  config["architectures"] = {spec.family->architecture};
  const bool is_nested = !spec.family->text_module.empty();
  if (is_nested && !config["text_config"].is_object()) config["text_config"] = JsonValue::object();
  write_text_model(spec, before, dtype, is_nested ? config["text_config"] : config);
  if (spec.tie_embeddings != before.tie_embeddings)
    config["tie_word_embeddings"] = spec.tie_embeddings;
  write_special_tokens(spec, before, config);
  // Without it, transformers takes a large tokenizer for a faulty one of Mistral's.
  if (config["transformers_version"].is_null()) config["transformers_version"] = "5.0.0";
  for (const char* key : {"torch_dtype", "dtype"}) config[key] = name_of(dtype);
  return json_file(config);
}

}  // namespace backspool
