// A decoder as a training config describes it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "models/decoder_spec.h"

namespace backspool {

/// The config keys that shape a model, with their defaults.
struct ShapeConfig {
  std::string model = "gpt2";  ///< One of `families_from_scratch`.
  int64_t n_layer = 12, n_head = 12, n_embd = 768;
  std::optional<int64_t> n_kv_head;  ///< Otherwise `n_head`.
  std::optional<int64_t> n_hidden;   ///< Otherwise 4 x `n_embd`; for Llama 8/3 x, rounded up to 64.
  std::optional<int64_t> head_dim;   ///< Otherwise `n_embd` / `n_head`.
  /// Of a family with experts. Otherwise 8, 2, and `n_hidden` / `n_expert_used`.
  std::optional<int64_t> n_expert, n_expert_used, n_expert_hidden;
  std::optional<int64_t> attention_interval;  ///< Of a family with recurrent layers. Otherwise 4.
  std::string init_style = "nanogpt";         ///< Or "modern".
  bool bias = false;
  double dropout = 0;
  double rope_theta = 10000;
  bool tie_embeddings = true;
  int64_t vocab_size = 0, block_size = 1024;

  int64_t kv_heads() const { return n_kv_head.value_or(n_head); }
  int64_t head_size() const { return head_dim.value_or(n_embd / n_head); }
  void check_heads_divide_width() const;
};

std::vector<std::string> families_from_scratch();
/// Whether a key means something only to families other than the one that `model` names.
bool is_key_of_other_families(std::string_view key, std::string_view model);

/// A new model. Refuses a shape that cannot be built, naming the key.
DecoderSpec spec_from_shape(const ShapeConfig& shape);

/// The keys that describe `spec`, all of them set. Every rotary family counts as "llama".
ShapeConfig shape_of(const DecoderSpec& spec);

}  // namespace backspool
