#include "framework/backends/devices.h"

#include <array>
#include <charconv>
#include <cstdlib>

#include "framework/backends/cpu/cpu_backend.h"
#include "framework/backends/plugin.h"
#include "framework/core/error.h"

namespace backspool {
namespace {

constexpr std::array<std::string_view, 2> kGpuKinds = {"cuda", "hip"};

BackendStatus survey(std::string_view kind) {
  BackendStatus status{.name = std::string(kind)};
  try {
    status.devices = load_plugin<GpuPlugin>(kind).devices();
  } catch (const Error& error) {
    status.why_unavailable = error.what();
  }
  return status;
}

}  // namespace

bool wants_portable_kernels() {
  const char* setting = std::getenv("BACKSPOOL_KERNELS");
  const std::string_view wanted = setting != nullptr ? setting : "";
  if (wanted.empty() || wanted == "portable") return !wanted.empty();
  refuse("BACKSPOOL_KERNELS is '{}'; set it to portable, or unset it", wanted);
}

Device& open_device(std::string_view name, int local_rank) {
  wants_portable_kernels();  // A misspelt value is refused on every device.
  if (name == "cpu") return cpu::backend();
  if (name == "auto") {
    for (const std::string_view kind : kGpuKinds) {
      if (!survey(kind).devices.empty()) return open_device(kind, local_rank);
    }
    return cpu::backend();
  }
  const std::string_view kind = name.substr(0, name.find(':'));
  bool is_valid = kind == kGpuKinds[0] || kind == kGpuKinds[1];
  unsigned index = 0;
  if (kind.size() < name.size()) {
    const auto [end, error] = std::from_chars(name.begin() + kind.size() + 1, name.end(), index);
    is_valid = is_valid && error == std::errc() && end == name.end();
  }
  if (!is_valid) refuse("device is '{}'; choose auto, cpu, cuda[:N] or hip[:N]", name);
  const BackendStatus status = survey(kind);
  if (status.devices.empty()) {
    refuse("device {} is not available: {}; try --device cpu", name, status.why_unavailable);
  }
  if (name == kind) index = local_rank % status.devices.size();
  if (index >= status.devices.size()) {
    refuse("device {} is not available: the last is {}", name, status.devices.back().id);
  }
  return load_plugin<GpuPlugin>(kind).open(static_cast<int>(index));
}

std::vector<BackendStatus> survey_backends() {
  std::vector<BackendStatus> all = {{.name = "cpu", .devices = {cpu::backend().info()}}};
  for (const std::string_view kind : kGpuKinds) all.push_back(survey(kind));
  return all;
}

}  // namespace backspool
