#include "framework/nn/kv_cache.h"

#include "framework/backends/backend.h"

namespace backspool {

KvCache::KvCache(Device& device, DType dtype, int64_t layers, const AttentionShape& shape,
                 int64_t batch, int64_t capacity)
    : start_(Tensor::full(device, {}, 0, DType::int32)) {
  const Shape held{batch, shape.kv_heads, capacity, shape.head_size};
  for (int64_t i = 0; i < layers; ++i) {
    layers_.push_back(
        {Tensor::empty(device, held, dtype), Tensor::empty(device, held, dtype), start_});
  }
}

void KvCache::advance(int64_t tokens) {
  launch(start_.device(), kernel::Increment{.counter = start_.data<int32_t>(),
                                            .amount = static_cast<int32_t>(tokens)});
}

void KvCache::clear() { start_.fill(0); }

void KvCache::broadcast_first() {
  for (const LayerCache& layer : layers_) {
    for (const Tensor& held : {layer.keys, layer.values}) {
      const int64_t others = held.shape()[0] - 1;
      const int64_t each = held.count() / held.shape()[0];
      if (others == 0) return;
      launch(held.device(), kernel::Copy{.from = held,
                                         .to = {held.view(each, {others, each})},
                                         .rows = others,
                                         .columns = each,
                                         .from_stride = 0,
                                         .to_stride = each});
    }
  }
}

}  // namespace backspool
