#include "framework/nn/kv_cache.h"

#include <algorithm>
#include <map>

#include "framework/backends/backend.h"

namespace backspool {

CacheShape::CacheShape(const std::vector<int64_t>& layer_windows, Range held,
                       const AttentionShape& heads, DType type)
    : attention(heads), dtype(type) {
  constexpr int64_t kEnoughGroups = 16;  // Each lengthens the table of a pass.
  std::map<int64_t, std::vector<int64_t>> by_window;
  for (int64_t i = 0; i < std::ssize(layer_windows); ++i) by_window[layer_windows[i]].push_back(i);
  int64_t size = std::ssize(layer_windows);
  for (const auto& [window, alike] : by_window) size = std::min(size, std::ssize(alike));
  size = std::max(size, ceil_div(std::ssize(layer_windows), kEnoughGroups));

  layers.resize(held.count());
  for (const auto& [window, alike] : by_window) {
    // They are dealt out in turn, so that a pipeline's stage has its share of each group.
    std::vector<int64_t> filled(ceil_div(std::ssize(alike), size));
    for (int64_t i = 0; i < std::ssize(alike); ++i) {
      const int64_t group = i % std::ssize(filled);
      if (held.contains(alike[i]))
        layers[alike[i] - held.first] = {groups() + group, filled[group]++};
    }
    slots = std::max(slots, std::ranges::max(filled));
    windows.insert(windows.end(), filled.size(), window);
  }
}

KvCache::KvCache(Device& device, const CacheShape& shape, int64_t pages)
    : layers_(shape.layers),
      pages_{pages, shape.attention.kv_heads, kPageSize, shape.attention.head_size},
      all_(Tensor::empty(device, {2 * shape.slots, pages_.count()}, shape.dtype)) {}

LayerCache KvCache::layer(int64_t index, const SequenceTable& sequences) const {
  constexpr int64_t kEntryWords = sizeof(kernel::Sequences::Entry) / sizeof(int32_t);
  const auto [group, slot] = layers_[index];
  SequenceTable own = sequences;
  if (const int64_t skipped = group * sequences.count * kEntryWords; skipped > 0)
    own.words = own.words.view(skipped, {own.words.count() - skipped});
  return {.keys = all_.view(2 * slot * all_.columns(), pages_),
          .values = all_.view((2 * slot + 1) * all_.columns(), pages_),
          .sequences = own};
}

void KvCache::copy_page(int64_t from, int64_t to) const {
  const int64_t each = pages_.count() / pages_[0];
  if (from == to || all_.count() == 0) return;
  launch(all_.device(), kernel::Copy{.from = all_.view(from * each, {each}),
                                     .to = {all_.view(to * each, {each})},
                                     .rows = all_.rows(),
                                     .columns = each,
                                     .from_stride = all_.columns(),
                                     .to_stride = all_.columns()});
}

}  // namespace backspool
