#pragma once

#include <cstdlib>
#include <utility>

#include "framework/backends/backend.h"

namespace backspool {

/// Stands in for a device, with unlimited memory, and does no work. Running the real code on it
/// gives that code's peak of tensor memory in an instant.
class DryRun final : public Backend {
 public:
  explicit DryRun(DeviceInfo info) : Backend(unlimited(std::move(info))) {}

  /// What its arenas have taken: the peak, and the gaps between tensors.
  int64_t reserved_bytes() const { return next_ - kFirst; }

  /// Takes for a moment what the kernel would, where that is large.
  void run(const kernel::Any& kernel) override;
  Memory allocate_pinned(int64_t bytes) override { return {std::calloc(bytes + 1, 1), std::free}; }
  void copy(const void* /*from*/, void* /*to*/, int64_t /*bytes*/) override {}
  std::unique_ptr<Event> record() override { return std::make_unique<Passed>(); }

 private:
  static constexpr intptr_t kFirst = 1 << 20;

  struct Passed final : Event {
    void wait() const override {}
    double seconds_since(const Event& /*earlier*/) const override { return 0; }
  };

  static DeviceInfo unlimited(DeviceInfo info) {
    info.memory_bytes = int64_t{1} << 60;
    return info;
  }
  /// Addresses that nothing ever reads.
  void* acquire_slab(int64_t bytes) override {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<void*>(std::exchange(next_, next_ + bytes));
  }
  void release_slab(void* /*slab*/, int64_t /*bytes*/) override {}

  intptr_t next_ = kFirst;
};

}  // namespace backspool
