#include "framework/engine/packed_updates.h"

#include <algorithm>
#include <queue>

#include "framework/core/error.h"
#include "framework/core/shape.h"
#include "framework/engine/packed_rows.h"

namespace backspool {

ExampleOrder in_epochs(Examples examples, uint64_t key, int64_t per_update) {
  const int64_t count = std::ssize(examples), places = round_up(count, per_update);
  return [=, all = std::move(examples), order = Sampler::of_items(count, key)](int64_t place) {
    const int64_t epoch = place / places, index = place % places;
    return index < count ? all[order.start_of(epoch * count + index)] : nullptr;
  };
}

int64_t PackedUpdates::spread(const Examples& longest_first, int64_t rows) const {
  using Load = std::pair<int64_t, int64_t>;  // The places taken, and the row.
  std::priority_queue<Load, std::vector<Load>, std::greater<>> emptiest;
  for (int64_t row = 0; row < rows; ++row) emptiest.emplace(0, row);
  rows_.assign(per_update_, {});
  int64_t most = 0;
  for (const auto& example : longest_first) {
    auto [taken, row] = emptiest.top();
    emptiest.pop();
    rows_[row].push_back(example);
    taken += example->size() - 1;
    emptiest.emplace(taken, row);
    most = std::max(most, taken);
  }
  return most;
}

const Examples& PackedUpdates::examples_in(int64_t row) const {
  if (row / per_update_ == update_) return rows_[row % per_update_];
  update_ = row / per_update_;
  Examples examples;
  int64_t total = 0;
  for (int64_t i = 0; i < per_update_; ++i) {
    auto example = order_(update_ * per_update_ + i);
    if (!example) continue;
    require(example->size() - 1 <= length_, "PackedUpdates: an example does not fit a row");
    total += example->size() - 1;
    examples.push_back(std::move(example));
  }
  std::ranges::stable_sort(examples, std::greater(), [](const auto& e) { return e->size(); });
  int64_t rows = ceil_div(total, length_);
  while ((places_ = spread(examples, rows)) > length_)
    rows = std::min(rows + 1 + rows / 32, per_update_);
  return rows_[row % per_update_];
}

void PackedUpdates::read(int64_t row, const Row& to) const { write_packed(examples_in(row), to); }

int64_t PackedUpdates::counted(int64_t row) const { return counted_tokens(examples_in(row)); }

int64_t PackedUpdates::places_used(int64_t row) const {
  examples_in(row);
  return places_;
}

}  // namespace backspool
