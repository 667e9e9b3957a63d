#include "framework/engine/weight_array.h"

namespace backspool {

void TensorArray::read(int group, int64_t first, float* to, int64_t count) const {
  groups[group].view(first, {count}).to(DType::float32).download(to);
}

void TensorArray::write(int group, int64_t first, In from, int64_t count) {
  const Tensor to = groups[group].view(first, {count});
  const Tensor staged =
      to.dtype() == from.dtype ? to : Tensor::empty(to.device(), {count}, from.dtype);
  staged.upload(from.data);
  if (to.dtype() != from.dtype) to.copy_from(staged);
}

}  // namespace backspool
