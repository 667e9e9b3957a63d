#pragma once

#include <memory>

#include "framework/nn/language_model.h"

namespace backspool {

/// A model that runs a frozen one, which others may share. Its store has only what it adds.
class ModelOverBase : public LanguageModel {
 public:
  explicit ModelOverBase(std::shared_ptr<LanguageModel> base)
      : LanguageModel(base->mesh()), base_(std::move(base)) {}

  LanguageModel& base() override { return *base_; }
  const LanguageModel& base() const override { return *base_; }

  Tensor blank_boundary(const Shape& ids) const override { return base_->blank_boundary(ids); }
  CacheShape cache_shape() const override { return base_->cache_shape(); }
  RouterShape routers() const override { return base_->routers(); }
  const Tensor& head() const override { return base_->head(); }
  float logit_cap() const override { return base_->logit_cap(); }
  int64_t vocab_size() const override { return base_->vocab_size(); }
  int64_t context_length() const override { return base_->context_length(); }
  /// Of a matrix's three products, the one for its gradient is left out.
  double training_flops_per_token(int64_t length) const override {
    return base_->training_flops_per_token(length) - base_->training_flops_per_token(0) / 3 +
           6 * static_cast<double>(active_parameters());
  }

 private:
  std::shared_ptr<LanguageModel> base_;
};

}  // namespace backspool
