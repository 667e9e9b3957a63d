#pragma once

#include <memory>
#include <span>
#include <vector>

#include "framework/data/sampler.h"
#include "framework/data/tokens.h"

namespace backspool {

/// What a trainer learns from: endless rows of tokens, each a pure function of its number. So a run
/// resumes anywhere, and any rank can read any row.
class BatchSource {
 public:
  virtual ~BatchSource() = default;
  /// `targets[t]` is the token that should follow `ids[t]`.
  virtual void read(int64_t row, std::span<int32_t> ids, std::span<int32_t> targets) const = 0;
};

/// Shuffled windows of one long text.
class Windows final : public BatchSource {
 public:
  Windows(TokenStream tokens, int64_t length, uint64_t key)
      : tokens_(std::move(tokens)), sampler_(tokens_.size(), length, key) {}

  void read(int64_t row, std::span<int32_t> ids, std::span<int32_t> targets) const override {
    const int64_t start = sampler_.start_of(row);
    tokens_.read(start, ids);
    tokens_.read(start + 1, targets);
  }

 private:
  TokenStream tokens_;
  Sampler sampler_;
};

/// Takes `share` of its rows from one source and the rest from another, evenly interleaved. Each
/// source's rows come in their own order, with none left out.
class Mixture final : public BatchSource {
 public:
  Mixture(std::shared_ptr<const BatchSource> first, double share,
          std::shared_ptr<const BatchSource> rest)
      : first_(std::move(first)), rest_(std::move(rest)), share_(share) {}

  void read(int64_t row, std::span<int32_t> ids, std::span<int32_t> targets) const override {
    const int64_t taken = taken_before(row);
    taken_before(row + 1) > taken ? first_->read(taken, ids, targets)
                                  : rest_->read(row - taken, ids, targets);
  }

 private:
  int64_t taken_before(int64_t row) const {
    return static_cast<int64_t>(static_cast<double>(row) * share_ + 0.5);
  }

  std::shared_ptr<const BatchSource> first_, rest_;
  double share_;
};

}  // namespace backspool
