#pragma once

#include <deque>
#include <map>
#include <memory>

#include "framework/ops/token_rows.h"
#include "models/lora_spec.h"
#include "models/over_base.h"

namespace backspool {

/// A model with a LoRA adapter. Its own store holds only the adapter, so that is all that an
/// optimizer or a checkpoint sees. The base is frozen by being allocated without gradients, and
/// knows of the adapter only through the passes that come from here.
class AdaptedModel final : public ModelOverBase {
 public:
  /// Refuses a target that is not a matrix of the blocks.
  AdaptedModel(std::shared_ptr<LanguageModel> frozen, LoraSpec spec);

  /// Adapters have the type of the activations.
  void allocate(Device& device, Precision precision, ParameterStore::Use use) override;
  /// Trained tokens start as the base's rows.
  void initialize(uint64_t seed, WeightArray& to) const override;

  /// What it adds to one of the base's tensors: scale * up down, for each expert if it has those.
  struct Change {
    StoredTensor down, up;
    float scale;
  };
  /// By that tensor's name.
  const std::map<std::string, Change>& changes() const { return changes_; }

  const Adaptation& adaptation() const { return adaptation_; }
  Tensor run_stage(const Tensor& ids, const Tensor& input, const Pass& pass) const override;
  const Tensor& head() const override { return adaptation_.head.instead_of(base().head()); }
  const TokenRows* head_rows() const override { return adaptation_.head.rows; }

  FileNames file_names() const override { return {LoraSpec::kConfigFile, LoraSpec::kWeightsStem}; }
  std::string config_json(DType /*dtype*/) const override {
    return spec_.config_json(is_transposed_, embedding_name_, base().text_module());
  }
  std::vector<StoredTensor> stored_tensors() const override { return tensors_; }

 private:
  /// The trained tokens of the embedding or of the head.
  struct Tokens {
    const Parameter* table = nullptr;
    const Parameter* values = nullptr;
    std::vector<int32_t> own;  ///< Those whose rows this rank holds.
    std::optional<TokenRows> rows;
  };

  Tokens train_tokens(const StoredTensor& table, const std::vector<int32_t>& ids);
  void adapt(const Parameter& weight, const std::vector<StoredTensor>& parts);
  /// peft wraps the experts' module once for each stack, so the first of two is in `base_layer`.
  void adapt_experts(const StoredTensor& stack, bool is_wrapped_again);
  void add_change(const StoredTensor& frozen, const std::string& module_ending, Change change);
  void replace_tables(const StoredTensor& embedding);
  void replace_norms();
  /// Declares a parameter that stands in for `frozen`, and is saved under the base's `name`.
  const Tensor* replace(const Parameter& frozen, const std::string& name,
                        const std::vector<Piece>& pieces, Role role);

  LoraSpec spec_;
  bool is_transposed_ = false;
  bool is_tied_ = true;
  std::string embedding_name_;
  Tokens embedding_, head_;
  std::deque<Adapter> adapters_;
  Adaptation adaptation_;
  std::vector<StoredTensor> tensors_;
  std::map<std::string, Change> changes_;
};

/// Whether it is the embedding of the tokens, or an untied head.
bool is_vocabulary(const StoredTensor& tensor);
/// Whether it is an adapter's own copy of one of those.
bool is_saved_table(const StoredTensor& tensor);
/// Its name without ".weight" or ".bias".
std::string module_of(const StoredTensor& tensor);

/// `base` itself, if the rank is 0.
std::unique_ptr<LanguageModel> with_adapters(std::unique_ptr<LanguageModel> base,
                                             const LoraSpec& spec);

/// Keeps the targets that name a module of `base`, if any do. peft does the same, so its users save
/// one list for several families.
void drop_absent_targets(LoraSpec& spec, const LanguageModel& base);

}  // namespace backspool
