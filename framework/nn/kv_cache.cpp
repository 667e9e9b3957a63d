#include "framework/nn/kv_cache.h"

#include "framework/backends/backend.h"

namespace backspool {

KvCache::KvCache(Device& device, const CacheShape& shape, int64_t pages)
    : pages_{pages, shape.attention.kv_heads, kPageSize, shape.attention.head_size},
      all_(Tensor::empty(device, {2 * shape.layers, pages_.count()}, shape.dtype)) {}

LayerCache KvCache::layer(int64_t index, const SequenceTable& sequences) const {
  return {.keys = all_.view(2 * index * all_.columns(), pages_),
          .values = all_.view((2 * index + 1) * all_.columns(), pages_),
          .sequences = sequences};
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
