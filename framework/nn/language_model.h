// All that the trainer, the generator and the evaluator know of a model.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "framework/nn/kv_cache.h"
#include "framework/nn/parameter_store.h"

namespace backspool {

/// What sets one forward pass apart from another. The default is evaluation.
struct Pass {
  Tensor dropout_keys;       ///< int32 [batch]: a random key for each sequence. Absent: no dropout.
  bool recompute = false;    ///< Keep only each block's input, and run the block again in backward.
  KvCache* cache = nullptr;  ///< The tokens follow those in the cache, which then advances.
};

/// One tensor of a Hugging Face checkpoint, as a run of rows of a parameter.
struct StoredTensor {
  std::string name;
  Shape shape;                           ///< In the file.
  const Parameter* parameter = nullptr;  ///< Null for zeros that only the format needs.
  int64_t offset = 0;                    ///< Its first element within the parameter.
  bool transposed = false;               ///< The file holds it as [inputs, outputs].
  std::vector<std::string> aliases;      ///< Other names that a file may have for it.
};

class LanguageModel {
 public:
  virtual ~LanguageModel() = default;

  /// The final, normalised hidden states [batch, length, width] of int32 `ids` [batch, length].
  virtual Tensor hidden_states(const Tensor& ids, const Pass& pass = {}) const = 0;
  /// The output projection. Its rows from `vocab_size` on are padding.
  virtual const Tensor& head() const = 0;
  virtual KvCache make_cache(int64_t batch, int64_t capacity) const = 0;

  virtual int64_t vocab_size() const = 0;
  virtual int64_t context_length() const = 0;
  /// Of forward and backward, in sequences of `length`, counted as the PaLM paper does.
  virtual double training_flops_per_token(int64_t length) const = 0;

  /// The text of config.json, for weights saved as `dtype`.
  virtual std::string config_json(DType dtype) const = 0;
  virtual std::vector<StoredTensor> stored_tensors() const = 0;

  ParameterStore& store() { return store_; }
  const ParameterStore& store() const { return store_; }

 private:
  ParameterStore store_;
};

}  // namespace backspool
