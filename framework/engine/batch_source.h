#pragma once

#include <cmath>
#include <memory>
#include <span>
#include <vector>

#include "framework/data/sampler.h"
#include "framework/data/tokens.h"

namespace backspool {

/// Room for one row of a batch.
struct Row {
  /// `targets[t]` is the token that should follow `ids[t]`, or -1 if it does not count.
  std::span<int32_t> ids, targets;
  /// As in `Packing`. Only a packed source writes these; they start as those of one sequence.
  std::span<int32_t> positions, following;
  std::span<int32_t> real;  ///< It starts as ones, and gets 0 for padding. It may be empty.
};

/// What a trainer learns from: endless rows of tokens, each a pure function of its number. So a run
/// resumes anywhere, and any rank can read any row.
class BatchSource {
 public:
  virtual ~BatchSource() = default;
  virtual void read(int64_t row, const Row& to) const = 0;
  /// How many of a row's targets count.
  virtual int64_t counted(int64_t row) const = 0;
  /// Whether a row may hold several sequences.
  virtual bool is_packed() const { return false; }
  /// From this place on, every row of this row's update is padding.
  virtual int64_t places_used(int64_t /*row*/) const { return INT64_MAX; }
  /// An estimate of the loss gains nothing by reading more than this many.
  virtual int64_t distinct_rows() const { return INT64_MAX; }
};

/// Shuffled windows of one long text.
class Windows final : public BatchSource {
 public:
  Windows(TokenStream tokens, int64_t length, uint64_t key)
      : tokens_(std::move(tokens)), sampler_(tokens_.size(), length, key), length_(length) {}

  void read(int64_t row, const Row& to) const override {
    const int64_t start = sampler_.start_of(row);
    tokens_.read(start, to.ids);
    tokens_.read(start + 1, to.targets);
  }
  int64_t counted(int64_t /*row*/) const override { return length_; }

 private:
  TokenStream tokens_;
  Sampler sampler_;
  int64_t length_;
};

/// Takes `share` of its rows from one source and the rest from another, evenly interleaved. Each
/// source's rows come in their own order, with none left out.
class Mixture final : public BatchSource {
 public:
  Mixture(std::shared_ptr<const BatchSource> first, double share,
          std::shared_ptr<const BatchSource> rest)
      : first_(std::move(first)), rest_(std::move(rest)), share_(share) {}

  void read(int64_t row, const Row& to) const override {
    const auto [is_first, own_row] = locate(row, share_);
    (is_first ? first_ : rest_)->read(own_row, to);
  }
  int64_t counted(int64_t row) const override {
    const auto [is_first, own_row] = locate(row, share_);
    return (is_first ? first_ : rest_)->counted(own_row);
  }
  bool is_packed() const override { return first_->is_packed() || rest_->is_packed(); }

  /// Whether a row is the first source's, and its number in its source.
  static std::pair<bool, int64_t> locate(int64_t row, double share) {
    const int64_t taken = std::llround(static_cast<double>(row) * share);
    if (std::llround(static_cast<double>(row + 1) * share) > taken) return {true, taken};
    return {false, row - taken};
  }

 private:
  std::shared_ptr<const BatchSource> first_, rest_;
  double share_;
};

}  // namespace backspool
