// The parts of Llama that its descendants share.
#pragma once

#include <optional>

#include "framework/io/json_writer.h"
#include "models/families/config_keys.h"
#include "models/families/family.h"
#include "models/families/tensor_names.h"

namespace backspool {

/// A family's values for the keys that a config leaves out. An absent size is required, or follows
/// from the others.
struct LlamaDefaults {
  int64_t context = 2048;
  std::optional<int64_t> vocab_size, depth, width, hidden, heads, kv_heads, head_size;
  const char* hidden_key = "intermediate_size";
  const char* activation_key = "hidden_act";
  Activation activation = Activation::swiglu;
  double eps = 1e-6;
  bool rotates_part = false;  ///< The family reads `partial_rotary_factor`.
};

/// Reads the sizes, and gives the model layers that are all alike: RMS norms, grouped queries and a
/// gated MLP, with no rotation, window or bias yet.
void read_llama_shape(const Json& config, DecoderSpec& spec, const LlamaDefaults& defaults = {});
/// Gives each layer the one rotation that the config has.
void read_llama_rope(const Json& config, DecoderSpec& spec);
/// Refuses `layer_types` that ask for anything else.
void require_full_attention(const Json& config);

void name_llama_attention(const AttentionSpec& mixer, TensorNames& names);
void name_llama_mlp(int64_t hidden, TensorNames& names);
void name_llama_tensors(const DecoderSpec& spec, TensorNames& names);

/// llama.cpp's `llama` also takes biases, any head size and every kind of scaling.
GgufNetwork llama_network(const DecoderSpec& spec);

JsonValue new_llama_keys(const ShapeConfig& shape);

}  // namespace backspool
