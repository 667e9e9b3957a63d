#include "framework/core/arena.h"

#include <algorithm>
#include <iterator>

#include "framework/core/portable.h"

namespace backspool {
namespace {

constexpr int64_t kSlabUnit = int64_t{2} << 20;  // A huge page, on CPUs and GPUs alike.
constexpr int64_t kSmallestSlab = int64_t{16} << 20;

}  // namespace

bool Arena::has_room(int64_t bytes) const {
  return !free_by_size_.empty() && free_by_size_.rbegin()->first >= bytes;
}

void* Arena::allocate(int64_t bytes) {
  bytes = round_up(std::max<int64_t>(bytes, 1), kAlignment);
  auto fit = free_by_size_.lower_bound({bytes, nullptr});
  if (fit == free_by_size_.end()) {
    const int64_t slab_bytes = std::max(kSmallestSlab, round_up(bytes, kSlabUnit));
    auto* slab = static_cast<std::byte*>(source_.acquire(slab_bytes));
    if (slab == nullptr) return nullptr;
    held_ += slab_bytes;
    blocks_[slab] = {slab_bytes, slab, true};
    fit = free_by_size_.emplace(slab_bytes, slab).first;
  }
  std::byte* start = fit->second;
  free_by_size_.erase(fit);
  Block& block = blocks_[start];
  if (const int64_t rest = block.bytes - bytes; rest > 0) {
    blocks_[start + bytes] = {rest, block.slab, true};
    free_by_size_.emplace(rest, start + bytes);
  }
  block = {bytes, block.slab, false};
  in_use_ += bytes;
  return start;
}

void Arena::free(void* pointer) {
  auto block = blocks_.find(static_cast<std::byte*>(pointer));
  in_use_ -= block->second.bytes;
  const auto claim = [&](auto neighbour) {
    if (!neighbour->second.free || neighbour->second.slab != block->second.slab) return false;
    free_by_size_.erase({neighbour->second.bytes, neighbour->first});
    return true;
  };
  if (const auto next = std::next(block); next != blocks_.end() && claim(next)) {
    block->second.bytes += next->second.bytes;
    blocks_.erase(next);
  }
  if (block != blocks_.begin() && claim(std::prev(block))) {
    std::prev(block)->second.bytes += block->second.bytes;
    block = std::prev(blocks_.erase(block));
  }
  block->second.free = true;
  free_by_size_.emplace(block->second.bytes, block->first);
}

void Arena::trim() {
  for (auto block = blocks_.begin(); block != blocks_.end();) {
    const auto next = std::next(block);
    const auto [bytes, slab, is_free] = block->second;
    const bool is_whole =
        block->first == slab && (next == blocks_.end() || next->second.slab != slab);
    if (is_free && is_whole) {
      free_by_size_.erase({bytes, slab});
      blocks_.erase(block);
      source_.release(slab, bytes);
      held_ -= bytes;
    }
    block = next;
  }
}

}  // namespace backspool
