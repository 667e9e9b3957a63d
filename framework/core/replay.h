#pragma once

#include <functional>

#include "framework/core/device.h"

namespace backspool {

/// Work that repeats with the same shapes and addresses. The first call runs it eagerly, which
/// tunes kernels and sizes the arena. On a GPU the second captures it as a CUDA graph, and from
/// then on the host code of `work` no longer runs.
///
/// So `work` takes whatever changes from tensors made beforehand, leaves its results in such
/// tensors, keeps none that it makes, and never waits for the device. Replays do not nest.
class Replay {
 public:
  Replay(Device& device, std::function<void()> work);
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay();

  void operator()();

 private:
  Device& device_;
  std::function<void()> work_;
  std::function<void()> graph_;
  bool warm_ = false;
};

}  // namespace backspool
