// All that the trainer, the scheduler and the evaluator know of a model.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "framework/nn/kv_cache.h"
#include "framework/nn/parameter_store.h"

namespace backspool {

/// What a training pass drops, and makes again in backward. Each is a number of blocks, counted
/// from a stage's first: backward comes to those last, when memory is plentiful. No result changes.
struct Recompute {
  int64_t norms = 0;   ///< Their norms' outputs, which cost next to nothing.
  int64_t mlps = 0;    ///< Their MLP's hidden layer: half of their memory, for one product.
  int64_t blocks = 0;  ///< All but their input.

  static Recompute everything() { return {.blocks = INT64_MAX}; }
  /// The settings in order, from nothing at 0 to everything at `last_notch`. The cheapest go first.
  static Recompute at(int64_t notch, int64_t layers) {
    const auto part = [&](int64_t n) { return std::clamp<int64_t>(notch - n * layers, 0, layers); };
    return {part(0), part(1), part(2)};
  }
  static int64_t last_notch(int64_t layers) { return 3 * layers; }
  explicit operator bool() const { return norms > 0 || mlps > 0 || blocks > 0; }
};

/// What sets one forward pass apart from another. The default is evaluation.
struct Pass {
  Tensor dropout_keys;  ///< int32 [batch]: a random key for each sequence. Absent: no dropout.
  Recompute recompute;
  /// The ids are one row of `sequences`, which follow those in the cache and are appended to it.
  /// `packing` then has only their positions.
  const KvCache* cache = nullptr;
  SequenceTable sequences;
  Tensor picked;  ///< int32 [1, count]: the tokens whose hidden states are wanted. Absent: all.
  Packing packing;
  const TokenRows* token_rows = nullptr;  ///< An adapter's, for some of the embedding's.
};

/// One tensor of a Hugging Face checkpoint, as a run of rows of a parameter.
struct StoredTensor {
  std::string name;
  Shape shape;                           ///< In the file.
  const Parameter* parameter = nullptr;  ///< Null for zeros that only the format needs.
  int64_t first_row = 0;
  bool transposed = false;           ///< The file holds it as [inputs, outputs].
  std::vector<std::string> aliases;  ///< Other names that a file may have for it.
};

class LanguageModel {
 public:
  explicit LanguageModel(const Mesh& mesh) : store_(mesh) {}
  virtual ~LanguageModel() = default;

  /// This pipeline stage's part of a pass over int32 `ids` [batch, length]. The first stage has no
  /// `input`, and the last gives the final, normalised hidden states [batch, length, width].
  virtual Tensor run_stage(const Tensor& ids, const Tensor& input, const Pass& pass) const = 0;
  /// Room for what one stage gives the next, for ids of this shape.
  virtual Tensor blank_boundary(const Shape& ids) const = 0;

  /// Runs every stage. On any but the last, the result only stands in for the hidden states.
  Tensor hidden_states(const Tensor& ids, const Pass& pass = {}) const;
  /// As `linear_cross_entropy`. Only the last stage calls it.
  Tensor loss(Tensor hidden, const Tensor& targets, float scale, const Tensor& factor = {}) const;
  /// Every rank gets these two. The logits are float32, and columns from `vocab_size` on are
  /// padding.
  TokenScores score(const Tensor& hidden, const Tensor& targets) const;
  Tensor logits(const Tensor& hidden) const;

  virtual CacheShape cache_shape() const = 0;

  virtual int64_t vocab_size() const = 0;
  virtual int64_t context_length() const = 0;
  /// Of forward and backward, in sequences of `length`, counted as the PaLM paper does.
  virtual double training_flops_per_token(int64_t length) const = 0;

  struct FileNames {
    const char* config = "config.json";
    const char* weights = "model";  ///< Before ".safetensors".
  };
  virtual FileNames file_names() const { return {}; }
  /// The text of the config, for weights saved as `dtype`.
  virtual std::string config_json(DType dtype) const = 0;
  virtual std::vector<StoredTensor> stored_tensors() const = 0;

  const Mesh& mesh() const { return store_.mesh(); }
  ParameterStore& store() { return store_; }
  const ParameterStore& store() const { return store_; }

  /// The tokens whose rows of the embedding and of the head this rank holds.
  Range classes() const { return mesh().tensor.share({0, vocab_size()}); }
  /// The output projection for those, and then padding.
  virtual const Tensor& head() const = 0;
  /// Those that stand in for some of its rows, if any do.
  virtual const TokenRows* head_rows() const { return nullptr; }

 private:
  ParameterStore store_;
};

}  // namespace backspool
