// What a GPU plug-in exports.
#pragma once

#include <string>
#include <vector>

#include "framework/backends/backend.h"
#include "framework/core/plugins.h"

namespace backspool {

struct Card {
  DeviceInfo info;
  std::string why_unusable;  ///< Empty if this build can use it.
};

struct GpuPlugin {
  /// Every card, in the runtime's order. Throws an Error that says why there are none.
  std::vector<Card> (*cards)();
  /// The same back end each time.
  Backend& (*open)(int index);
  /// Waits for the work that is now queued. It needs no turn, and spoils no other thread's capture.
  void (*drain)(Device& device);
};

/// Whether BACKSPOOL_KERNELS is "portable". Throws an InputError if it is set to anything else.
bool wants_portable_kernels();

}  // namespace backspool
