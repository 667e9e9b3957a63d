// What a GPU plug-in exports.
#pragma once

#include <vector>

#include "framework/backends/backend.h"

namespace backspool {

struct Plugin {
  /// Throws an Error that says why there are none.
  std::vector<DeviceInfo> (*devices)();
  /// The same back end each time.
  Backend& (*open)(int index);
};

}  // namespace backspool

extern "C" __attribute__((visibility("default"))) const backspool::Plugin* backspool_plugin();
