#include "offload/host/gpu_helper.h"

#include "framework/backends/backend.h"

namespace backspool::offload {

GpuHelper::GpuHelper(ParameterStore& store, UpdateRule rule)
    : store_(store),
      rule_(rule),
      scalars_(Tensor::empty(store.device(), {sizeof(UpdateScalars) / sizeof(float)})),
      squared_norm_(Tensor::empty(store.device(), {})),
      inward_(store.device().open_lane()),
      outward_(store.device().open_lane()) {
  for (Slot& slot : slots_)
    slot = {Tensor::empty(store.device(), {3 * Chunk::kMostWeights}), store.device().record()};
}

void GpuHelper::begin(const UpdateScalars& scalars, const Tensor& squared_norm) {
  scalars_.send([&](void* host) { std::memcpy(host, &scalars, sizeof(scalars)); });
  squared_norm_.copy_from(squared_norm);
}

void GpuHelper::wait_for_room() const { slots_[next_].returned->wait(); }

void GpuHelper::run(const Chunk& chunk, float* record, float weight_decay) {
  wait_for_room();
  Slot& slot = slots_[std::exchange(next_, (next_ + 1) % slots_.size())];
  auto* own = slot.record.data<float>();
  inward_->copy(record, own, 4 * chunk.record_floats())->wait();
  const ParameterGroup& group = store_.groups()[chunk.group];
  const Tensor values = group.values.view(chunk.first, {chunk.count});
  launch(store_.device(), kernel::Update{rule_,
                                         scalars_.tensor().data<UpdateScalars>(),
                                         squared_norm_.data<float>(),
                                         weight_decay,
                                         group.grads.data<float>() + chunk.first,
                                         own,
                                         own + chunk.stride(),
                                         chunk.arrays > 2 ? own + 2 * chunk.stride() : nullptr,
                                         {},
                                         chunk.count});
  values.copy_from(slot.record.view(0, {chunk.count}));
  slot.returned =
      outward_->copy(own, record, 4 * chunk.record_floats(), store_.device().record().get());
}

void GpuHelper::finish() const {
  for (const Slot& slot : slots_) slot.returned->wait();
}

}  // namespace backspool::offload
