#include "framework/backends/devices.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <cstdlib>

#include "framework/backends/cpu/cpu_backend.h"
#include "framework/backends/plugin.h"
#include "framework/core/error.h"
#include "framework/core/reporting.h"

namespace backspool {
namespace {

constexpr std::array<std::string_view, 2> kGpuKinds = {"cuda", "hip"};

std::string objection_to(const Card& card) {
  return fmt::format("{} ({}) {}", card.info.id, card.info.model, card.why_unusable);
}

BackendStatus survey(std::string_view kind) {
  BackendStatus status{.name = std::string(kind)};
  try {
    for (const Card& card : load_plugin<GpuPlugin>(kind).cards()) {
      card.why_unusable.empty() ? status.devices.push_back(card.info)
                                : status.passed_over.push_back(objection_to(card));
    }
    require(!status.devices.empty(), "{}", fmt::join(status.passed_over, ", and "));
  } catch (const Error& error) {
    status.why_unavailable = error.what();
  }
  return status;
}

/// Whether the kernel has a driver for such cards, even if this build cannot reach them.
bool has_driver(std::string_view kind) {
  return access(kind == "cuda" ? "/dev/nvidiactl" : "/dev/kfd", F_OK) == 0;
}

void note_passed_over(const BackendStatus& status) {
  for (const std::string& card : status.passed_over) note_once("warning: " + card);
  if (status.devices.empty() && status.passed_over.empty() && has_driver(status.name)) {
    note_once(fmt::format("warning: this machine has a GPU, but {} is not available: {}",
                          status.name, status.why_unavailable));
  }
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
      const BackendStatus status = survey(kind);
      if (!status.devices.empty()) return open_device(kind, local_rank);
      note_passed_over(status);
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
  if (name == kind) {
    note_passed_over(status);
    return open_device(status.devices[local_rank % status.devices.size()].id);
  }
  const auto& plugin = load_plugin<GpuPlugin>(kind);
  const std::vector<Card> cards = plugin.cards();
  if (index >= cards.size()) {
    refuse("device {} is not available: the last is {}", name, status.devices.back().id);
  }
  if (!cards[index].why_unusable.empty()) {
    refuse("device {}; try --device {}", objection_to(cards[index]), status.devices[0].id);
  }
  return plugin.open(static_cast<int>(index));
}

std::vector<BackendStatus> survey_backends() {
  std::vector<BackendStatus> all = {{.name = "cpu", .devices = {cpu::backend().info()}}};
  for (const std::string_view kind : kGpuKinds) all.push_back(survey(kind));
  return all;
}

}  // namespace backspool
