#include "models/shape_config.h"

#include <fmt/ranges.h>

#include <string_view>

#include "framework/backends/expert_kernels.h"
#include "framework/core/error.h"
#include "framework/io/json_writer.h"
#include "models/families/family.h"
#include "models/hugging_face.h"

namespace backspool {
namespace {

void check_size(std::string_view key, int64_t value, int64_t limit = DecoderSpec::kMaxSize) {
  if (value < 1 || value > limit) refuse("{} is {}; set it between 1 and {}", key, value, limit);
}

void check_shape(const ShapeConfig& shape) {
  check_size("n_layer", shape.n_layer, DecoderSpec::kMaxLayers);
  check_size("n_head", shape.n_head);
  check_size("n_kv_head", shape.kv_heads());
  check_size("n_embd", shape.n_embd);
  check_size("n_hidden", shape.n_hidden.value_or(1));
  check_size("head_dim", shape.head_dim.value_or(1), DecoderSpec::kMaxSize / shape.n_head);
  const int64_t experts = shape.n_expert.value_or(8);
  check_size("n_expert", experts, kernel::Route::kMostExperts);
  check_size("n_expert_used", shape.n_expert_used.value_or(2),
             std::min(experts, kernel::Route::kMostUsed));
  check_size("n_expert_hidden", shape.n_expert_hidden.value_or(1));
  check_size("vocab_size", shape.vocab_size);
  check_size("block_size", shape.block_size);
  if (!shape.head_dim) shape.check_heads_divide_width();
  if (shape.n_head % shape.kv_heads() != 0)
    refuse("n_head ({}) must be a multiple of n_kv_head ({})", shape.n_head, shape.kv_heads());
  if (!(shape.dropout >= 0 && shape.dropout < 1)) {
    refuse("dropout is {}; it must be at least 0 and less than 1", shape.dropout);
  }
}

/// A new model only reads text, so its name leaves that out.
std::string_view name_from_scratch(const Family& family) {
  return family.name.substr(0, family.name.rfind("_text"));
}

}  // namespace

void ShapeConfig::check_heads_divide_width() const {
  if (n_embd % n_head != 0) refuse("n_embd ({}) must be a multiple of n_head ({})", n_embd, n_head);
}

std::vector<std::string> families_from_scratch() {
  std::vector<std::string> names;
  for (const Family* family : all_families()) {
    if (family->new_config != nullptr) names.emplace_back(name_from_scratch(*family));
  }
  return names;
}

bool is_key_of_other_families(std::string_view key, std::string_view model) {
  return std::ranges::any_of(all_families(), [&](const Family* family) {
    return family->new_config != nullptr && name_from_scratch(*family) != model &&
           std::ranges::count(family->own_keys, key) > 0;
  });
}

DecoderSpec spec_from_shape(const ShapeConfig& shape) {
  const Family* family = nullptr;
  for (const Family* one : all_families()) {
    if (one->new_config != nullptr && name_from_scratch(*one) == shape.model) family = one;
  }
  if (family == nullptr) {
    refuse("model is '{}'; choose one of {}, or name a checkpoint in init_from", shape.model,
           fmt::join(families_from_scratch(), ", "));
  }
  check_shape(shape);
  JsonValue config = {{"model_type", family->name},
                      {"vocab_size", shape.vocab_size},
                      {"architectures", {family->architecture}}};
  config.update(JsonValue::parse(family->new_config(shape)));
  config["tie_word_embeddings"] = shape.tie_embeddings;
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) config[key] = nullptr;
  DecoderSpec spec = spec_from_config(Json::parse(json_text(config), "the new model"));
  spec.dropout = static_cast<float>(shape.dropout);
  spec.init_style = shape.init_style == "modern" ? InitStyle::modern : InitStyle::nanogpt;
  return spec;
}

ShapeConfig shape_of(const DecoderSpec& spec) {
  const LayerSpec& layer = spec.layers.back();
  ShapeConfig shape{
      .model = spec.learned_positions ? "gpt2" : "llama",
      .n_layer = spec.depth(),
      .n_head = layer.mixer.shape.heads,
      .n_embd = spec.width,
      .n_kv_head = layer.mixer.shape.kv_heads,
      .n_hidden = layer.feed_forward.hidden,
      .head_dim = layer.mixer.shape.head_size,
      .bias = layer.mixer.qkv_bias || layer.feed_forward.bias,
      .dropout = spec.dropout,
      .rope_theta = layer.mixer.rope.value_or(RopeSpec()).theta,
      .tie_embeddings = spec.tie_embeddings,
      .vocab_size = spec.vocab_size,
      .block_size = spec.context,
  };
  if (const ExpertsSpec* experts = spec.experts()) {
    shape.n_expert = experts->count;
    shape.n_expert_used = experts->used;
    shape.n_expert_hidden = experts->each.hidden;
  }
  if (spec.attention_interval() > 1) shape.attention_interval = spec.attention_interval();
  return shape;
}

}  // namespace backspool
