#include "models/families/family.h"

#include <algorithm>
#include <array>

namespace backspool {

extern const Family kGpt2, kLlama, kMistral, kQwen2, kQwen3, kGranite, kGraniteHybrid, kGemma3Text,
    kGemma3, kGemma4Text, kGemma4, kQwen3Moe, kGptOss, kQwen35Text, kQwen35, kQwen35MoeText,
    kQwen35Moe;

std::span<const Family* const> all_families() {
  static constexpr std::array kAll = {
      &kGpt2,          &kLlama,      &kMistral, &kQwen2,         &kQwen3,    &kGranite,
      &kGraniteHybrid, &kGemma3Text, &kGemma3,  &kGemma4Text,    &kGemma4,   &kQwen3Moe,
      &kGptOss,        &kQwen35Text, &kQwen35,  &kQwen35MoeText, &kQwen35Moe};
  return kAll;
}

const Family* find_family(std::string_view name) {
  const auto all = all_families();
  const auto found = std::ranges::find(all, name, &Family::name);
  return found != all.end() ? *found : nullptr;
}

TokenizerFiles read_tokenizer_files(const fs::path& path) {
  return TokenizerFiles::read(path, [](const Json& config) {
    const Family* family = find_family(config["model_type"].string(""));
    return family != nullptr ? family->tokenizer : TokenizerClass();
  });
}

}  // namespace backspool
