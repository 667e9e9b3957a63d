#pragma once

#include <memory>

#include "framework/data/packing.h"
#include "framework/engine/batch_source.h"

namespace backspool {

/// Lays examples end to end in a row.
void write_packed(std::span<const std::shared_ptr<const Example>> examples, const Row& to);
int64_t counted_tokens(std::span<const std::shared_ptr<const Example>> examples);

/// Rows of packed examples. Each epoch has every row once, in a new order, and then as many empty
/// rows as make it a multiple of `rows_in_update`.
class PackedRows final : public BatchSource {
 public:
  PackedRows(std::shared_ptr<const PackedExamples> packed, uint64_t key,
             int64_t rows_in_update = 1);

  void read(int64_t row, const Row& to) const override;
  int64_t counted(int64_t row) const override;
  bool is_packed() const override { return true; }
  int64_t distinct_rows() const override { return std::ssize(packed_->rows); }

 private:
  std::span<const std::shared_ptr<const Example>> examples_in(int64_t row) const;

  std::shared_ptr<const PackedExamples> packed_;
  Sampler order_;
  int64_t rows_in_epoch_;
};

}  // namespace backspool
