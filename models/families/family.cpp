#include "models/families/family.h"

#include <algorithm>
#include <array>

namespace backspool {

extern const Family kGpt2, kLlama, kMistral, kQwen2, kQwen3, kGranite, kGraniteHybrid;

std::span<const Family* const> all_families() {
  static constexpr std::array kAll = {&kGpt2,  &kLlama,   &kMistral,      &kQwen2,
                                      &kQwen3, &kGranite, &kGraniteHybrid};
  return kAll;
}

const Family* find_family(std::string_view name) {
  const auto all = all_families();
  const auto found = std::ranges::find(all, name, &Family::name);
  return found != all.end() ? *found : nullptr;
}

}  // namespace backspool
