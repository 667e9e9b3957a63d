// A decoder as llama.cpp knows it: its keys, and the layouts of its tensors.
#pragma once

#include <string>
#include <vector>

#include "models/families/family.h"
#include "runs/exporting/gguf/file.h"

namespace backspool::gguf {

class Architecture {
 public:
  /// Refuses a model that llama.cpp has no network for, and notes where it would compute otherwise.
  explicit Architecture(const DecoderSpec& spec);

  const std::string& name() const { return network_.name; }
  /// Turns the `rows` rows of a tensor, by its name there, into what that network expects.
  void convert(const std::string& tensor, int64_t rows, std::vector<float>& values) const;

  Keys keys;
  /// By how much each rotated pair is slowed; empty unless the keys cannot say it.
  std::vector<float> rope_divisors;

 private:
  void set(const std::string& key, Value value) { keys[name() + "." + key] = std::move(value); }
  void set_size(const std::string& key, int64_t size) { set(key, static_cast<uint32_t>(size)); }
  void set_rope(const RopeSpec& rope);

  GgufNetwork network_;
  LayerSpec layer_;  ///< The one that the keys describe: without a window, if there is such a one.
};

}  // namespace backspool::gguf
