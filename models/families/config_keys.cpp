#include "models/families/config_keys.h"

namespace backspool {
namespace {

constexpr const char* kOriginalContext = "original_max_position_embeddings";

void read_llama3_scaling(const Json& parameters, RopeSpec& rope) {
  rope.slow_turns = positive_in(parameters["low_freq_factor"]);
  rope.fast_turns = positive_in(parameters["high_freq_factor"]);
  if (rope.fast_turns <= rope.slow_turns)
    parameters["high_freq_factor"].refuse_value("it must be above low_freq_factor");
}

void read_yarn_scaling(const Json& parameters, RopeSpec& rope) {
  const auto unless_zero = [&](const char* key, double fallback) {
    return parameters[key].number(0) != 0 ? multiplier_in(parameters[key]) : fallback;
  };
  if (rope.theta <= 1) parameters.refuse_value("YaRN needs a rope_theta above 1");
  rope.slow_turns = unless_zero("beta_slow", 1);
  rope.fast_turns = unless_zero("beta_fast", 32);
  rope.truncates = parameters["truncate"].boolean(!parameters.has("truncate"));
  const double strength = unless_zero("mscale", 0), undone = unless_zero("mscale_all_dim", 0);
  const double usual = strength > 0 && undone > 0 ? yarn_attention_factor(rope.factor, strength) /
                                                        yarn_attention_factor(rope.factor, undone)
                                                  : yarn_attention_factor(rope.factor);
  rope.attention_factor = multiplier_in(parameters["attention_factor"], usual);
}

}  // namespace

int64_t size_in(const Json& value, std::optional<int64_t> fallback) {
  return value.integer(1, DecoderSpec::kMaxSize, fallback);
}

double positive_in(const Json& value, std::optional<double> fallback) {
  const double number = value.number(fallback);
  if (!(number > 0 && number < 1e30)) value.refuse_value("it must be a positive number");
  return number;
}

double multiplier_in(const Json& value, std::optional<double> fallback) {
  const double number = value.number(fallback);
  if (!(number >= 1e-6 && number <= 1e6)) value.refuse_value("it must be between 1e-6 and 1e6");
  return number;
}

void refuse_if(bool is_unsupported, const Json& value) {
  if (is_unsupported) value.refuse_value("that is not supported");
}

void check_heads(const AttentionShape& shape, const Json& size, const Json& kv_heads) {
  if (shape.heads % shape.kv_heads != 0)
    kv_heads.refuse_value("it must divide num_attention_heads");
  if (shape.head_size == 0 || shape.head_size % 2 != 0 ||
      shape.query_width() > DecoderSpec::kMaxSize)
    size.refuse_value("heads need an even size, and at most 2^24 elements together");
}

std::vector<bool> layers_of_type_in(const Json& types, int64_t depth, std::string_view type) {
  std::vector<bool> found;
  for (const Json& one : types.items()) {
    found.push_back(one.string() == type);
    refuse_if(!found.back() && one.string() != "full_attention", one);
  }
  if (!found.empty() && std::ssize(found) != depth)
    types.refuse_value("it needs one for each layer");
  return found;
}

std::vector<bool> windowed_layers_in(const Json& types, int64_t depth) {
  return layers_of_type_in(types, depth, "sliding_attention");
}

RopeSpec rope_in(const Json& parameters, double theta, int64_t original_context,
                 bool rotates_part) {
  RopeSpec rope{.theta = positive_in(parameters["rope_theta"], theta)};
  refuse_if(!rotates_part && parameters["partial_rotary_factor"].number(1) != 1,
            parameters["partial_rotary_factor"]);
  for (const auto& [key, value] : parameters.members()) refuse_if(value.is_object(), value);
  const Json type = parameters[parameters["rope_type"] ? "rope_type" : "type"];
  const std::string scaling = type.string("default");
  if (scaling == "default") return rope;
  if (scaling != "linear" && scaling != "llama3" && scaling != "yarn")
    type.refuse_value("only linear, llama3 and yarn scaling are supported");
  rope.scaling = scaling == "linear"   ? RopeSpec::Scaling::linear
                 : scaling == "llama3" ? RopeSpec::Scaling::llama3
                                       : RopeSpec::Scaling::yarn;
  rope.factor = positive_in(parameters["factor"]);
  if (scaling == "linear") return rope;
  rope.original_context = size_in(parameters[kOriginalContext], original_context);
  (scaling == "llama3" ? read_llama3_scaling : read_yarn_scaling)(parameters, rope);
  return rope;
}

Json rope_parameters_in(const Json& config) {
  return config[config["rope_scaling"].members().empty() ? "rope_parameters" : "rope_scaling"];
}

RopeSpec shared_rope_in(const Json& config, int64_t context, double usual_theta,
                        bool rotates_part) {
  const Json parameters = rope_parameters_in(config);
  const double theta =
      parameters["rope_theta"] ? 0 : positive_in(config["rope_theta"], usual_theta);
  RopeSpec rope = rope_in(parameters, theta, context, rotates_part);
  if (rope.original_context > 0)
    rope.original_context = size_in(config[kOriginalContext], rope.original_context);
  return rope;
}

}  // namespace backspool
