#include "framework/data/packing.h"

#include <map>

#include "framework/core/error.h"
#include "framework/data/sampler.h"

namespace backspool {

PackedExamples::PackedExamples(const Examples& examples, int64_t length, uint64_t key)
    : length(length) {
  if (examples.empty()) return;
  const Sampler order = Sampler::of_items(std::ssize(examples), key);
  std::multimap<int64_t, size_t> rows_by_room;
  for (int64_t i = 0; i < std::ssize(examples); ++i) {
    const std::shared_ptr<const Example>& example = examples[order.start_of(i)];
    const int64_t places = example->size() - 1;
    require(places > 0 && places <= length, "PackedExamples: {} places do not fit {}", places,
            length);
    auto fit = rows_by_room.lower_bound(places);
    if (fit == rows_by_room.end()) {
      fit = rows_by_room.emplace(length, rows.size());
      rows.emplace_back();
    }
    const auto [room, row] = *fit;
    rows_by_room.erase(fit);
    rows_by_room.emplace(room - places, row);
    rows[row].push_back(example);
  }
}

double PackedExamples::fullness() const {
  int64_t taken = 0;
  for (const Examples& row : rows) {
    for (const auto& example : row) taken += example->size() - 1;
  }
  return static_cast<double>(taken) / static_cast<double>(std::ssize(rows) * length);
}

}  // namespace backspool
