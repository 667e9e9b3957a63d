#include "framework/engine/packed_rows.h"

#include <algorithm>

namespace backspool {

PackedRows::PackedRows(std::shared_ptr<const PackedExamples> packed, uint64_t key,
                       int64_t rows_in_update)
    : packed_(std::move(packed)),
      order_(Sampler::of_items(distinct_rows(), key)),
      rows_in_epoch_((distinct_rows() + rows_in_update - 1) / rows_in_update * rows_in_update) {}

std::span<const std::shared_ptr<const Example>> PackedRows::examples_in(int64_t row) const {
  const int64_t epoch = row / rows_in_epoch_, index = row % rows_in_epoch_;
  if (index >= distinct_rows()) return {};
  return packed_->rows[order_.start_of(epoch * distinct_rows() + index)];
}

void PackedRows::read(int64_t row, const Row& to) const { write_packed(examples_in(row), to); }

int64_t PackedRows::counted(int64_t row) const { return counted_tokens(examples_in(row)); }

void write_packed(std::span<const std::shared_ptr<const Example>> examples, const Row& to) {
  // Padding is sequences of one token, which cost attention least.
  for (const std::span<int32_t> part : {to.ids, to.positions, to.following})
    std::ranges::fill(part, 0);
  std::ranges::fill(to.targets, -1);
  size_t at = 0;
  for (const auto& example : examples) {
    const auto places = static_cast<int32_t>(example->size() - 1);
    for (int32_t i = 0; i < places; ++i, ++at) {
      to.ids[at] = example->ids[i];
      if (example->counts[i + 1]) to.targets[at] = example->ids[i + 1];
      to.positions[at] = i;
      to.following[at] = places - 1 - i;
    }
  }
  std::ranges::fill(to.real.subspan(std::min(at, to.real.size())), 0);
}

int64_t counted_tokens(std::span<const std::shared_ptr<const Example>> examples) {
  int64_t total = 0;
  for (const auto& example : examples) total += example->counted();
  return total;
}

}  // namespace backspool
