#include "framework/core/tensor.h"

#include <cstddef>

#include "framework/core/error.h"

namespace backspool {

Tensor Tensor::empty(Device& device, const Shape& shape, DType dtype) {
  require(!is_quantized(dtype) || (shape.rank() > 0 && shape[-1] % kBlockWidth == 0),
          "empty: the rows of {} are not whole blocks of {}", shape, name_of(dtype));
  Tensor tensor;
  tensor.device_ = &device;
  tensor.shape_ = shape;
  tensor.dtype_ = dtype;
  tensor.memory_ = device.allocate(tensor.bytes());
  tensor.data_ = tensor.memory_.get();
  return tensor;
}

Tensor Tensor::full(Device& device, const Shape& shape, float value, DType dtype) {
  Tensor tensor = empty(device, shape, dtype);
  tensor.fill(value);
  return tensor;
}

Tensor Tensor::from_floats(Device& device, const Shape& shape, std::span<const float> values,
                           DType dtype) {
  require(std::ssize(values) == shape.count(), "from_floats: {} values do not fill {}",
          values.size(), shape);
  const Tensor tensor = empty(device, shape);
  tensor.upload(values.data());
  return tensor.to(dtype);
}

Tensor Tensor::from_ints(Device& device, const Shape& shape, std::span<const int32_t> values) {
  require(std::ssize(values) == shape.count(), "from_ints: {} values do not fill {}", values.size(),
          shape);
  Tensor tensor = empty(device, shape, DType::int32);
  tensor.upload(values.data());
  return tensor;
}

Device& Tensor::device() const {
  require(device_ != nullptr, "Tensor: this tensor is absent");
  return *device_;
}

Tensor Tensor::reshape(const Shape& shape) const {
  require(shape.count() == count(), "reshape: {} cannot become {}", shape_, shape);
  Tensor reshaped = *this;
  reshaped.shape_ = shape;
  return reshaped;
}

Tensor Tensor::view(int64_t offset, const Shape& shape) const {
  require(offset >= 0 && offset + shape.count() <= count(), "view: {} from element {} is not in {}",
          shape, offset, shape_);
  require(!is_quantized(dtype_) || (offset | shape.count()) % kBlockWidth == 0,
          "view: {} from element {} cuts a block of {}", shape, offset, name_of(dtype_));
  require(!is_interleaved, "view: interleaved weights are only for products and lookups");
  Tensor part = *this;
  part.grad_slot = nullptr;
  part.shape_ = shape;
  part.data_ = static_cast<std::byte*>(data_) + bytes_of(dtype_, offset);
  return part;
}

Tensor Tensor::bits_as(DType dtype) const {
  require(bytes_of(dtype, kBlockWidth) == bytes_of(dtype_, kBlockWidth),
          "bits_as: {} and {} differ in size", name_of(dtype), name_of(dtype_));
  Tensor same = view(0, shape_);
  same.dtype_ = dtype;
  return same;
}

Tensor Tensor::view_rows(int64_t first, int64_t count) const {
  return view(first * columns(), {count, columns()});
}

Tensor Tensor::clone() const {
  Tensor copy = empty_like();
  copy.copy_from(*this);
  return copy;
}

Tensor Tensor::to(DType dtype) const {
  if (dtype == dtype_) return view(0, shape_);
  Tensor converted = empty(device(), shape_, dtype);
  converted.copy_from(*this);
  return converted;
}

void Tensor::copy_from(const Tensor& source) const {
  require(source.count() == count(), "copy_from: {} does not fill {}", source.shape_, shape_);
  require(source.device_ == device_, "copy_from: the tensors are on different devices");
  if (source.dtype_ == dtype_) return device().copy(source.data_, data_, bytes());
  require(source.dtype_ != DType::int32 && dtype_ != DType::int32,
          "copy_from: {} does not convert to {}", name_of(source.dtype_), name_of(dtype_));
  device().convert(source, {*this}, count());
}

void Tensor::download(void* host) const {
  device().copy(data_, host, bytes());
  device().synchronize();
}

std::vector<float> Tensor::to_floats() const {
  std::vector<float> values(count());
  to(DType::float32).download(values.data());
  return values;
}

std::vector<int32_t> Tensor::to_ints() const {
  std::vector<int32_t> values(count());
  to(DType::int32).download(values.data());
  return values;
}

float Tensor::item() const {
  require(count() == 1, "item: {} is not one element", shape_);
  return to_floats()[0];
}

}  // namespace backspool
