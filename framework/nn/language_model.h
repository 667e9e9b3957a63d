// All that the trainer, the scheduler and the evaluator know of a model.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "framework/nn/parameter_store.h"
#include "framework/nn/pass.h"
#include "framework/nn/stored_tensor.h"
#include "framework/nn/weight_array.h"
#include "framework/ops/head.h"

namespace backspool {

/// A model's mixtures of experts. All zeros if it has none.
struct RouterShape {
  int64_t layers = 0, experts = 0, used = 0;         ///< `layers` counts the dense ones too.
  int64_t sparse_layers = 0, own_sparse_layers = 0;  ///< In all, and on this pipeline stage.
};

class LanguageModel {
 public:
  explicit LanguageModel(const Mesh& mesh) : store_(mesh) {}
  virtual ~LanguageModel() = default;

  /// The model without any adapter, over the same weights. If it has none, that is itself.
  virtual LanguageModel& base() { return *this; }
  virtual const LanguageModel& base() const { return *this; }
  bool is_adapted() const { return &base() != this; }
  /// How many adapters a pass may choose among. The first is the model's own, or none.
  virtual int64_t adapter_choices() const { return 1; }

  /// Places `store()`. A frozen base is allocated and filled before that.
  virtual void allocate(Device& device, Precision precision, ParameterStore::Use use) {
    store_.allocate(device, precision, use);
  }
  /// Writes the starting weights of `store()`, at full precision.
  virtual void initialize(uint64_t seed, WeightArray& to) const {
    initialize_weights(store_, seed, to);
  }

  /// This pipeline stage's part of a pass over int32 `ids` [batch, length]. The first stage has no
  /// `input`, and the last gives the final, normalised hidden states [batch, length, width].
  virtual Tensor run_stage(const Tensor& ids, const Tensor& input, const Pass& pass) const = 0;
  /// Room for what one stage gives the next, for ids of this shape.
  virtual Tensor blank_boundary(const Shape& ids) const = 0;

  /// Runs every stage. On any but the last, the result only stands in for the hidden states.
  Tensor hidden_states(const Tensor& ids, const Pass& pass = {}) const;
  /// As `linear_cross_entropy`. Only the last stage calls it.
  Tensor loss(Tensor hidden, const Tensor& targets, float scale, const Tensor& factor = {},
              const Tensor& picked = {}) const;
  /// Every rank gets these two. The logits are float32, and columns from `vocab_size` on are
  /// padding. `temperature` divides them.
  TokenScores score(Tensor hidden, const Tensor& targets, const Tensor& picked = {}) const;
  Tensor logits(const Tensor& hidden, const AdapterChoice& adapters = {},
                float temperature = 1) const;

  virtual CacheShape cache_shape() const = 0;
  virtual RouterShape routers() const { return {}; }
  /// The weights that a token goes through: all but the experts that it does not choose.
  int64_t active_parameters() const;

  virtual int64_t vocab_size() const = 0;
  virtual int64_t context_length() const = 0;
  /// Of forward and backward, in sequences of `length`, counted as the PaLM paper does.
  virtual double training_flops_per_token(int64_t length) const = 0;

  struct FileNames {
    const char* config = "config.json";
    const char* weights = "model";  ///< Before ".safetensors".
  };
  virtual FileNames file_names() const { return {}; }
  /// If its files also hold parts that see or hear: the module among them that it is.
  virtual std::string_view text_module() const { return {}; }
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
  /// If not 0, a logit z becomes cap * tanh(z / cap).
  virtual float logit_cap() const { return 0; }
  /// Those four, as an op takes them. Hidden states that are divided by `temperature` then give
  /// logits that are divided by it, as the cap is too.
  Head output(float temperature = 1) const;

 protected:
  /// For this rank's `classes()`, on the last stage.
  virtual Tensor own_logits(const Tensor& hidden, const AdapterChoice& adapters, float cap) const;

 private:
  ParameterStore store_;
};

}  // namespace backspool
