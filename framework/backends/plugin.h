// What a GPU plug-in exports.
#pragma once

#include <vector>

#include "framework/backends/backend.h"
#include "framework/core/plugins.h"

namespace backspool {

struct GpuPlugin {
  /// Throws an Error that says why there are none.
  std::vector<DeviceInfo> (*devices)();
  /// The same back end each time.
  Backend& (*open)(int index);
};

/// Whether BACKSPOOL_KERNELS is "portable". Throws an InputError if it is set to anything else.
bool wants_portable_kernels();

}  // namespace backspool
