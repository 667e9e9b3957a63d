#pragma once

#include <functional>

#include "framework/backends/kernels.h"
#include "framework/core/device.h"

namespace backspool {

/// A device that runs kernels. Every Device is one.
class Backend : public Device {
 public:
  using Device::Device;

  static Backend& of(Device& device) { return static_cast<Backend&>(device); }

  /// Enqueues a kernel.
  virtual void run(const kernel::Any& kernel) = 0;

  /// Rearranges a weight matrix in place, if another layout suits this device's products, and says
  /// whether it did. It can then only be multiplied by, as [outputs, inputs], or looked up in.
  virtual bool interleave(Out /*matrix*/, int64_t /*rows*/, int64_t /*columns*/) { return false; }

  void convert(In from, Target to, int64_t count) final;
  void fill(Out to, int64_t count, float value) final;

  /// While set, `launch` hands each kernel to this, which must `run` it. Profiles use it.
  std::function<void(const kernel::Any&)> interceptor;
};

/// Enqueues a kernel on a device.
void launch(Device& device, const kernel::Any& kernel);

}  // namespace backspool
