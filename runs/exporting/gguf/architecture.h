// A decoder as llama.cpp knows it: its keys, and the names and layouts of its tensors.
#pragma once

#include <string>
#include <vector>

#include "models/decoder_spec.h"
#include "runs/exporting/gguf/file.h"

namespace backspool::gguf {

struct Architecture {
  /// Refuses a model that llama.cpp has no network for, and notes where it would compute otherwise.
  explicit Architecture(const DecoderSpec& spec);

  /// The rows of a tensor, by its name here, among which `interleave` moves; 0 if they stay.
  int64_t interleaved_rows(const std::string& tensor) const;

  std::string name;  ///< "gpt2", "llama", "qwen2" or "qwen3".
  Keys keys;
  /// By how much each rotated pair is slowed; empty unless the keys cannot say it.
  std::vector<float> rope_divisors;

 private:
  int64_t head_size_;
};

/// Such as "blk.0.attn_q.weight" for "model.layers.0.self_attn.q_proj.weight".
std::string tensor_name(const std::string& in_transformers);

/// We rotate element i of a head with element i + size / 2, as transformers does. llama.cpp's
/// `llama` rotates neighbours, so each head's rows of Q and K go 0, size / 2, 1, size / 2 + 1, ...
std::vector<float> interleave(const std::vector<float>& values, int64_t head_size, int64_t width);

}  // namespace backspool::gguf
