#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "framework/core/device.h"
#include "framework/core/dtype.h"
#include "framework/core/shape.h"

namespace backspool {

struct GradSlot;

/// A dense row-major array on a device. Copying a Tensor shares its memory. A default-constructed
/// one is absent, which is how optional inputs are passed.
class Tensor {
 public:
  Tensor() = default;

  static Tensor empty(Device& device, const Shape& shape, DType dtype = DType::float32);
  static Tensor full(Device& device, const Shape& shape, float value, DType dtype = DType::float32);
  static Tensor from_floats(Device& device, const Shape& shape, std::span<const float> values,
                            DType dtype = DType::float32);
  static Tensor from_ints(Device& device, const Shape& shape, std::span<const int32_t> values);

  explicit operator bool() const { return device_ != nullptr; }
  Device& device() const;
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t count() const { return shape_.count(); }
  int64_t bytes() const { return bytes_of(dtype_, count()); }
  /// Ops see a tensor as a matrix: the last size is its columns, and all the others its rows.
  int64_t columns() const { return shape_.rank() == 0 ? 1 : shape_[-1]; }
  int64_t rows() const { return columns() == 0 ? 0 : count() / columns(); }

  /// The address on the device; null for an absent tensor.
  template <class T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }
  operator In() const {
    return {data_, dtype_, is_settled, is_interleaved, rounds_products, widens_blocks};
  }
  operator Out() const { return {data_, dtype_}; }
  /// Whether no other tensor shares this memory, so that an op may overwrite it.
  bool is_unique() const { return memory_.use_count() == 1; }

  /// The same elements in another shape. Gradients flow through.
  Tensor reshape(const Shape& shape) const;

  // No gradient flows through the rest.

  /// The elements from `offset` on, seen as `shape`.
  Tensor view(int64_t offset, const Shape& shape) const;
  /// The same bits, as another type of the same size.
  Tensor bits_as(DType dtype) const;
  /// Rows `first` to `first + count` as a matrix.
  Tensor view_rows(int64_t first, int64_t count) const;
  /// New, uninitialised memory on the same device.
  Tensor empty_like() const { return empty(device(), shape_, dtype_); }
  Tensor empty_like(const Shape& shape) const { return empty(device(), shape, dtype_); }
  Tensor clone() const;
  /// This tensor's memory if it has that type, and otherwise a converted copy.
  Tensor to(DType dtype) const;

  /// Enqueues a copy of `source`, which is on the same device, converting its type.
  void copy_from(const Tensor& source) const;
  void fill(float value) const { device().fill(*this, count(), value); }
  /// Enqueues a copy of `bytes()` bytes from the host, under the rules of `Device::copy`.
  void upload(const void* host) const { device().copy(host, data_, bytes()); }

  // These wait for the device.
  void download(void* host) const;
  std::vector<float> to_floats() const;
  std::vector<int32_t> to_ints() const;
  float item() const;

  /// Where this tensor's gradient gathers; null if it needs none. See autograd/grad.h.
  std::shared_ptr<GradSlot> grad_slot;
  /// See `In`. A parameter store sets these on its weights.
  bool is_settled = false, is_interleaved = false, rounds_products = false, widens_blocks = false;

 private:
  Memory memory_;
  void* data_ = nullptr;
  Device* device_ = nullptr;
  Shape shape_;
  DType dtype_ = DType::float32;
};

}  // namespace backspool
