#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "framework/ops/adapter.h"
#include "models/lora.h"

namespace backspool {

/// Several adapters over one base, for inference. Each sequence of a pass may have any of them.
class AdapterMix final : public ModelOverBase {
 public:
  explicit AdapterMix(const std::shared_ptr<LanguageModel>& frozen)
      : ModelOverBase(frozen), frozen_(frozen) {}

  /// The next choice, which knows the first `vocab_size` of the base's tokens. Returns it for the
  /// caller to allocate and fill, or null if the rank is 0, which stands for the base alone.
  LanguageModel* add(const LoraSpec& spec, int64_t vocab_size);
  /// Call it once all are filled: it copies their matrices.
  void allocate(Device& device, Precision precision, ParameterStore::Use use) override;

  int64_t adapter_choices() const override { return std::ssize(members_); }
  /// The pass must have its adapters' `ids`.
  Tensor run_stage(const Tensor& ids, const Tensor& input, const Pass& pass) const override;

  std::string config_json(DType dtype) const override { return base().config_json(dtype); }
  std::vector<StoredTensor> stored_tensors() const override { return {}; }

 private:
  struct Member {
    std::unique_ptr<AdaptedModel> model;
    int64_t vocab_size = 0;
  };

  Tensor own_logits(const Tensor& hidden, const AdapterChoice& adapters, float cap) const override;
  void refuse_inner_norms() const;
  void stack_matrices();
  void hide_unknown_tokens();

  std::shared_ptr<LanguageModel> frozen_;
  std::vector<Member> members_;
  std::deque<AdapterStack> stacks_;
  Adaptation mix_;
  Tensor logit_bias_;  ///< A row for each member. Absent if they all know every token.
};

}  // namespace backspool
