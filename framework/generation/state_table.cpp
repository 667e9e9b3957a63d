#include "framework/generation/state_table.h"

#include <algorithm>

namespace backspool {

StateTable::StateTable(int64_t slots) : slots_(slots) {
  for (int32_t slot = 1; slot <= slots; ++slot) free_.push_back({slot});
}

StateTable::Snapshot StateTable::find(std::span<const int32_t> tokens, int32_t adapter) {
  Snapshot best;
  auto place = free_.end();
  for (auto one = free_.begin(); one != free_.end(); ++one) {
    const int64_t length = std::ssize(one->tokens);
    if (one->adapter != adapter || length <= best.length || length > std::ssize(tokens) ||
        !std::ranges::equal(one->tokens, tokens.first(length)))
      continue;
    best = {one->slot, length};
    place = one;
  }
  if (place != free_.end()) free_.splice(free_.end(), free_, place);
  return best;
}

int32_t StateTable::take() {
  const int32_t slot = free_.front().slot;
  free_.pop_front();
  return slot;
}

void StateTable::release(int32_t slot, std::span<const int32_t> tokens, int32_t adapter) {
  if (find(tokens, adapter).length == std::ssize(tokens)) return free_.push_front({slot});
  free_.push_back({slot, {tokens.begin(), tokens.end()}, adapter});
}

}  // namespace backspool
