#include "framework/backends/cpu/panels/engine.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>

#include "framework/core/error.h"

namespace backspool::cpu::panels {

const Engine& choose_engine() {
  static const std::vector<Engine> kAll = [] {
    std::vector<Engine> all = native_engines();
    all.push_back(portable_engine());
    return all;
  }();
  const char* setting = std::getenv("BACKSPOOL_SIMD");
  const std::string_view limit = setting != nullptr ? setting : "";
  const auto first = limit.empty() ? kAll.begin() : std::ranges::find(kAll, limit, &Engine::name);
  if (first == kAll.end()) {
    std::vector<std::string_view> names(kAll.size() - 1);
    std::transform(kAll.begin(), kAll.end() - 1, names.begin(),
                   [](const Engine& one) { return one.name; });
    refuse("BACKSPOOL_SIMD is '{}'; set it to {} or none, or unset it", limit,
           fmt::join(names, ", "));
  }
  return *std::find_if(first, kAll.end(), [](const Engine& one) { return one.is_supported; });
}

const Engine& engine() {
  static const Engine& chosen = choose_engine();
  return chosen;
}

}  // namespace backspool::cpu::panels
