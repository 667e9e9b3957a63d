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
    slot = {store.device().allocate(12 * Chunk::kMostWeights), store.device().record()};
  store.device().recall_loan = [this] { repay_last(); };
}

GpuHelper::~GpuHelper() { store_.device().recall_loan = nullptr; }

bool GpuHelper::fetch_early(const Chunk& chunk, const float* record) {
  Device& device = store_.device();
  const int64_t bytes = 4 * chunk.record_floats();
  const Memory loan = device.borrow(bytes);
  if (loan)
    loans_.push_back({loan, inward_->copy(record, loan.get(), bytes, device.record().get())});
  return loan != nullptr;
}

void GpuHelper::repay_last() {
  loans_.back().copied->wait();
  loans_.pop_back();
}

void GpuHelper::repay() {
  while (!loans_.empty()) repay_last();
}

void GpuHelper::begin(const UpdateScalars& scalars, const Tensor& squared_norm) {
  scalars_.send([&](void* host) { std::memcpy(host, &scalars, sizeof(scalars)); });
  squared_norm_.copy_from(squared_norm);
}

void GpuHelper::wait_for_room() const { slots_[next_].copied->wait(); }

GpuHelper::Slot& GpuHelper::fetch(const Chunk& chunk, const float* record) {
  if (chunk.index < std::ssize(loans_)) return loans_[chunk.index];
  wait_for_room();
  Slot& slot = slots_[std::exchange(next_, (next_ + 1) % slots_.size())];
  slot.copied = inward_->copy(record, slot.record.get(), 4 * chunk.record_floats());
  return slot;
}

void GpuHelper::run(const Chunk& chunk, float* record) {
  Slot& slot = fetch(chunk, record);
  slot.copied->wait();
  auto* own = static_cast<float*>(slot.record.get());
  const ParameterGroup& group = store_.groups()[chunk.group];
  const Tensor values = group.values.view(chunk.first, {chunk.count});
  launch(store_.device(), kernel::Update{.rule = rule_,
                                         .scalars = scalars_.tensor().data<UpdateScalars>(),
                                         .squared_norm = squared_norm_.data<float>(),
                                         .weight_decay = chunk.weight_decay,
                                         .grads = group.grads.view(chunk.first, {chunk.count}),
                                         .weights = chunk.has_master() ? Out{own} : Out(values),
                                         .state1 = chunk.state(own, 0),
                                         .state2 = chunk.state(own, 1),
                                         .count = chunk.count,
                                         .rate_factor = chunk.rate_factor,
                                         .rounding_key = chunk.rounding_key});
  if (chunk.has_master()) store_.device().convert({own}, {values}, chunk.count);
  slot.copied =
      outward_->copy(own, record, 4 * chunk.record_floats(), store_.device().record().get());
}

void GpuHelper::finish() {
  repay();
  for (const Slot& slot : slots_) slot.copied->wait();
}

}  // namespace backspool::offload
