#include "framework/nn/weight_array.h"

namespace backspool {

TensorArray::TensorArray(const ParameterStore& store)
    : WeightArray(all_of(store)), groups{store.groups()[0].values, store.groups()[1].values} {}

TensorArray::TensorArray(Device& device, const GroupRanges& ranges)
    : WeightArray(ranges),
      groups{Tensor::full(device, {ranges[0].count()}, 0),
             Tensor::full(device, {ranges[1].count()}, 0)} {}

void TensorArray::read(int group, int64_t first, float* to, int64_t count) const {
  groups[group].view(first - held[group].first, {count}).to(DType::float32).download(to);
}

void TensorArray::write(int group, int64_t first, In from, int64_t count) {
  upload_converted(from, groups[group].view(first - held[group].first, {count}));
}

void upload_converted(In from, const Tensor& to) {
  const Tensor staged =
      to.dtype() == from.dtype ? to : Tensor::empty(to.device(), to.shape(), from.dtype);
  staged.upload(from.data);
  if (to.dtype() != from.dtype) to.copy_from(staged);
}

void initialize_weights(const ParameterStore& store, uint64_t seed, WeightArray& to) {
  for (const Parameter& p : store.parameters()) {
    p.for_each_patch(Range::everything(), to.held[p.group], [&](const Patch& patch) {
      const Tensor values = Tensor::empty(store.device(), {patch.count()});
      p.fill_initial(seed, patch, values);
      to.write(p.group, patch.offset, values, patch.count());
    });
  }
}

}  // namespace backspool
