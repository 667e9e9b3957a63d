#include "tests/support/devices.h"

#include "framework/backends/devices.h"

namespace backspool {

const std::vector<std::string>& available_devices() {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> found;
    for (const BackendStatus& backend : survey_backends()) {
      if (!backend.devices.empty()) found.push_back(backend.name);
    }
    return found;
  }();
  return names;
}

Device& DeviceTest::device() { return open_device(GetParam()); }

}  // namespace backspool
