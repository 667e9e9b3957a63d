// How a model's makers want it sampled: its generation_config.json.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "framework/io/json.h"

namespace backspool {

class GenerationConfig {
 public:
  static constexpr const char* kFile = "generation_config.json";

  GenerationConfig() = default;
  /// Without that file, the keys come from the model's `config`, where older models have them.
  GenerationConfig(const fs::path& folder, const Json& config);

  Json operator[](std::string_view key) const { return keys_[key]; }
  /// 0 is off, which a file written for vLLM spells -1.
  int64_t top_k(int64_t fallback) const;
  /// Those of `suppress_tokens`, and the `bad_words_ids` that are single tokens and not `stops`.
  std::vector<int32_t> banned_tokens(std::span<const int32_t> stops) const;
  std::vector<std::string> stop_strings() const;
  /// Names the keys that change what transformers generates, and do nothing here.
  void note_unapplied(bool is_length_given) const;
  /// Adds to `eos_token_id`.
  void add_end(int32_t token);
  /// The file for a model that has been taught to end with `eos`, which may be -1, and whose
  /// config.json has `ends`. It is empty if config.json says it all.
  std::string text(int32_t eos, const std::vector<int32_t>& ends) const;

 private:
  Json keys_;
  bool has_file_ = false;
  bool has_new_end_ = false;  ///< Then there must be a file, since an adapter has no config.json.
};

}  // namespace backspool
