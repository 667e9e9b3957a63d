#pragma once

#include <array>
#include <cstring>
#include <memory>

#include "framework/core/tensor.h"

namespace backspool {

/// Fills one tensor again and again without waiting for the device, through a ring of pinned
/// buffers.
class Feeder {
 public:
  explicit Feeder(Tensor tensor)
      : tensor_(std::move(tensor)),
        ring_(tensor_.device().allocate_pinned(kSlots * tensor_.bytes())) {}

  const Tensor& tensor() const { return tensor_; }

  /// Enqueues an upload of what `fill` writes to the host memory that it is given.
  template <class Fill>
  void send(Fill fill) {
    slot_ = (slot_ + 1) % kSlots;
    if (sent_[slot_]) sent_[slot_]->wait();
    void* host = static_cast<char*>(ring_.get()) + slot_ * tensor_.bytes();
    fill(host);
    tensor_.upload(host);
    sent_[slot_] = tensor_.device().record();
  }

 private:
  static constexpr int64_t kSlots = 4;

  Tensor tensor_;
  Memory ring_;
  std::array<std::unique_ptr<Event>, kSlots> sent_;
  int64_t slot_ = 0;
};

}  // namespace backspool
