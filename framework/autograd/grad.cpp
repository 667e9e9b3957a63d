#include "framework/autograd/grad.h"

#include <utility>

#include "framework/core/error.h"

namespace backspool {

Grad::Grad(const Tensor& tensor) : slot_(tensor.grad_slot) {
  if (!slot_) return;
  device_ = &tensor.device();
  shape_ = tensor.shape();
  dtype_ = slot_->is_leaf ? slot_->buffer.dtype() : tensor.dtype();  // Absent, it is float32.
}

Target Grad::target() const {
  if (!slot_) return {};
  Tensor& buffer = slot_->buffer;
  if (!buffer) {
    buffer = Tensor::empty(*device_, shape_, dtype_);
  } else if (!slot_->is_leaf && !buffer.is_unique()) {
    buffer = buffer.clone();  // Another tensor adopted the same gradient.
  }
  return {buffer, std::exchange(slot_->written, true)};
}

Tensor Grad::for_sparse_add() const {
  if (!slot_) return {};
  if (!target().accumulate) slot_->buffer.fill(0);
  return slot_->buffer.view(0, shape_);
}

void Grad::add(const Tensor& gradient) const {
  if (!slot_) return;
  if (slot_->written || slot_->is_leaf || gradient.dtype() != dtype_) {
    return device_->convert(gradient, target(), shape_.count());
  }
  slot_->buffer = gradient;
  slot_->written = true;
}

Tensor Grad::take() const {
  if (!slot_ || !std::exchange(slot_->written, false)) return {};
  return std::exchange(slot_->buffer, {}).view(0, shape_);
}

Float32Gradient::Float32Gradient(const Grad& grad) : grad_(grad) {
  if (grad && grad.dtype_ != DType::float32) temporary_ = Tensor::empty(*grad.device_, grad.shape_);
}

void Float32Gradient::finish() const {
  if (temporary_) grad_.add(temporary_);
}

Tensor with_grad(Tensor tensor, Tensor buffer) {
  require(tensor.dtype() != DType::int32, "with_grad: an int32 tensor has no gradient");
  require(!buffer || ((buffer.dtype() == DType::float32 || buffer.dtype() == tensor.dtype()) &&
                      buffer.count() == tensor.count() && &buffer.device() == &tensor.device()),
          "with_grad: the buffer must be {}, in float32 or the tensor's type, on its device",
          tensor.shape());
  tensor.grad_slot = std::make_shared<GradSlot>(GradSlot{std::move(buffer), false, true});
  return tensor;
}

Tensor grad_of(const Tensor& leaf) {
  require(leaf.grad_slot && leaf.grad_slot->is_leaf, "grad_of: the tensor is not from with_grad");
  return leaf.grad_slot->written ? leaf.grad_slot->buffer.view(0, leaf.shape()) : Tensor();
}

}  // namespace backspool
