#include "framework/nn/kv_cache.h"

#include <algorithm>
#include <map>

#include "framework/backends/backend.h"

namespace backspool {

namespace {

/// Layers that have one window and one width.
struct AlikeLayers {
  std::vector<int64_t> layers;
  int64_t per_slot = 1;

  int64_t slots() const { return ceil_div(std::ssize(layers), per_slot); }
};

SequenceTable entries_of(int64_t group, SequenceTable sequences) {
  constexpr int64_t kEntryWords = sizeof(kernel::Sequences::Entry) / sizeof(int32_t);
  if (const int64_t skipped = group * sequences.count * kEntryWords; skipped > 0)
    sequences.words = sequences.words.view(skipped, {sequences.words.count() - skipped});
  return sequences;
}

}  // namespace

CacheShape::CacheShape(const std::vector<Need>& needs, Range held, DType type)
    : layers(needs.size()), dtype(type) {
  constexpr int64_t kEnoughGroups = 16;  // Each lengthens the table of a pass.
  std::map<std::pair<int64_t, int64_t>, AlikeLayers> kinds;
  int64_t widest = 0;
  for (int64_t i = 0; i < std::ssize(needs); ++i) {
    if (needs[i].state_floats > 0) {
      is_recurrent = true;
      layers[i].state_offset = state_floats;
      if (held.contains(i)) state_floats += round_up(needs[i].state_floats, 32);
      continue;
    }
    const int64_t width = needs[i].most_kv_heads * needs[i].head_size;
    if (!needs[i].lender) kinds[{needs[i].window, width}].layers.push_back(i);
    widest = std::max(widest, width);
  }
  int64_t size = std::ssize(needs), total = 0;  // In slots.
  for (auto& [kind, alike] : kinds) {
    alike.per_slot = widest / kind.second;
    size = std::min(size, alike.slots());
    total += alike.slots();
  }
  size = std::max(size, ceil_div(total, kEnoughGroups));

  for (const auto& [kind, alike] : kinds) {
    // They are dealt out in turn, so that a pipeline's stage has its share of each group.
    std::vector<int64_t> filled(ceil_div(alike.slots(), size));
    for (int64_t i = 0; i < std::ssize(alike.layers); ++i) {
      if (!held.contains(alike.layers[i])) continue;
      const Need& need = needs[alike.layers[i]];
      const int64_t group = i % std::ssize(filled), before = filled[group]++;
      const int64_t width = need.kv_heads * need.head_size;
      const Place place{groups() + group, before / alike.per_slot, before % alike.per_slot * width,
                        need.kv_heads, need.head_size};
      layers[alike.layers[i]] = place;
      slots = std::max(slots, place.slot + 1);
      slot_width = std::max(slot_width, place.offset + width);
    }
    windows.insert(windows.end(), filled.size(), kind.first);
  }
  for (size_t i = 0; i < needs.size(); ++i) {
    if (const std::optional<int64_t> lender = needs[i].lender) layers[i] = layers[*lender];
  }
}

KvCache::KvCache(Device& device, const CacheShape& shape, int64_t pages, int64_t states)
    : layers_(shape.layers),
      groups_(shape.groups()),
      pages_(pages),
      page_stride_(kPageSize * shape.slot_width),
      all_(Tensor::empty(device, {2 * shape.slots, pages * page_stride_}, shape.dtype)),
      states_(Tensor::empty(device, {states, shape.state_floats})) {}

LayerCache KvCache::layer(int64_t index, const SequenceTable& sequences) const {
  const auto [group, slot, offset, kv_heads, head_size, no_state] = layers_[index];
  const Shape shape{pages_, kv_heads, kPageSize, head_size};
  const int64_t first = 2 * slot * all_.columns() + offset * kPageSize;
  return {.keys = all_.view(first, shape),
          .values = all_.view(first + all_.columns(), shape),
          .sequences = entries_of(group, sequences),
          .page_gap = page_stride_ - kv_heads * kPageSize * head_size};
}

LayerStates KvCache::states(int64_t index, const SequenceTable& sequences) const {
  return {states_.view(layers_[index].state_offset, {1}), states_.columns(),
          entries_of(groups_, sequences)};
}

void KvCache::copy_state(int64_t from, int64_t to) const {
  if (from != to && states_.count() > 0)
    states_.view_rows(to, 1).copy_from(states_.view_rows(from, 1));
}

void KvCache::copy_page(int64_t from, int64_t to) const {
  const int64_t each = page_stride_;
  if (from == to || all_.count() == 0) return;
  launch(all_.device(), kernel::Copy{.from = all_.view(from * each, {each}),
                                     .to = {all_.view(to * each, {each})},
                                     .rows = all_.rows(),
                                     .columns = each,
                                     .from_stride = all_.columns(),
                                     .to_stride = all_.columns()});
}

}  // namespace backspool
