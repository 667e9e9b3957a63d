// Finds and opens devices. GPU back ends are plug-ins, loaded on first use, so that the program
// starts on a machine without their libraries.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "framework/core/device.h"

namespace backspool {

/// Opens "cpu", "cuda", "cuda:N", "hip" or "hip:N"; "auto" is a GPU, or else the CPU. Without an N,
/// ranks on one machine take its GPUs in turn. Throws an InputError that says why one is missing.
/// Cards that cannot be used are passed over, with a note.
Device& open_device(std::string_view name, int local_rank = 0);

struct BackendStatus {
  std::string name;
  std::vector<DeviceInfo> devices;
  std::string why_unavailable;           ///< Empty when there are devices.
  std::vector<std::string> passed_over;  ///< Each card that cannot be used, and why.
};

/// Every kind of back end, the CPU first, and what it finds on this machine.
std::vector<BackendStatus> survey_backends();

}  // namespace backspool
