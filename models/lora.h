#pragma once

#include <deque>
#include <memory>

#include "framework/nn/language_model.h"
#include "framework/nn/weight_array.h"
#include "framework/ops/token_rows.h"
#include "models/lora_spec.h"

namespace backspool {

/// A model with LoRA adapters on its matrices. Its own store holds only the adapters, so those are
/// all that an optimizer or a checkpoint sees. The base is frozen by being allocated for inference.
class AdaptedModel final : public LanguageModel {
 public:
  /// Refuses a target that is not a matrix of the blocks.
  AdaptedModel(std::unique_ptr<LanguageModel> base, LoraSpec spec);

  LanguageModel& base() const { return *base_; }
  /// Beside the base, which comes first. Adapters have the type of its activations.
  void allocate(ParameterStore::Use use);
  /// Writes the base's rows for the trained tokens, which is how a new adapter starts.
  void start_token_rows(WeightArray& to) const;

  Tensor run_stage(const Tensor& ids, const Tensor& input, const Pass& pass) const override {
    store().reach({0, std::ssize(store().parameters())});
    Pass own = pass;
    own.token_rows = held_rows(embedding_);
    return base_->run_stage(ids, input, own);
  }
  Tensor blank_boundary(const Shape& ids) const override { return base_->blank_boundary(ids); }
  CacheShape cache_shape() const override { return base_->cache_shape(); }
  const Tensor& head() const override { return base_->head(); }
  const TokenRows* head_rows() const override { return held_rows(is_tied_ ? embedding_ : head_); }
  int64_t vocab_size() const override { return base_->vocab_size(); }
  int64_t context_length() const override { return base_->context_length(); }
  /// Of a matrix's three products, the one for its gradient is left out.
  double training_flops_per_token(int64_t length) const override {
    return base_->training_flops_per_token(length) - base_->training_flops_per_token(0) / 3 +
           6 * static_cast<double>(store().count());
  }

  FileNames file_names() const override { return {LoraSpec::kConfigFile, LoraSpec::kWeightsStem}; }
  std::string config_json(DType /*dtype*/) const override {
    return spec_.config_json(is_transposed_, embedding_name_);
  }
  std::vector<StoredTensor> stored_tensors() const override { return tensors_; }

 private:
  /// The trained tokens of the embedding or of the head.
  struct Tokens {
    const Parameter *table = nullptr, *values = nullptr;
    std::vector<int32_t> own;  ///< Those whose rows this rank holds.
    std::optional<TokenRows> rows;
  };

  static const TokenRows* held_rows(const Tokens& tokens) {
    return tokens.rows ? &*tokens.rows : nullptr;
  }
  Tokens train_tokens(const StoredTensor& table, const std::vector<int32_t>& ids);
  void adapt(const Parameter& weight, const std::vector<StoredTensor>& parts);

  std::unique_ptr<LanguageModel> base_;
  LoraSpec spec_;
  bool is_transposed_ = false, is_tied_ = true;
  std::string embedding_name_;
  Tokens embedding_, head_;
  std::deque<Adapter> adapters_;
  std::vector<StoredTensor> tensors_;
};

/// Whether it is the embedding of the tokens, or an untied head.
bool is_vocabulary(const StoredTensor& tensor);

/// `base` itself, if the rank is 0.
std::unique_ptr<LanguageModel> with_adapters(std::unique_ptr<LanguageModel> base,
                                             const LoraSpec& spec);

/// Keeps the targets that name a module of `base`, if any do. peft does the same, so its users save
/// one list for several families.
void drop_absent_targets(LoraSpec& spec, const LanguageModel& base);

}  // namespace backspool
