#include "framework/data/token_digest.h"

#include <algorithm>
#include <array>

namespace backspool {
namespace {

constexpr uint64_t kDigestBase = 0x9e3779b97f4a7c15;

/// Falling powers of the base. With them no product waits for another, as it would in Horner's
/// rule.
constexpr auto kDigestWeights = [] {
  std::array<uint64_t, 2048> weights{};
  uint64_t power = 1;
  for (size_t i = weights.size(); i-- > 0; power *= kDigestBase) weights[i] = power;
  return weights;
}();

}  // namespace

TokenDigest TokenDigest::of(std::span<const int32_t> ids) {
  TokenDigest whole;
  while (!ids.empty()) {
    const int64_t count = std::min(std::ssize(ids), std::ssize(kDigestWeights));
    const uint64_t* weights = &kDigestWeights[kDigestWeights.size() - count];
    const int32_t* from = ids.data();
    uint64_t sum = 0;
    for (int64_t i = 0; i < count; ++i) sum += weights[i] * static_cast<uint32_t>(from[i]);
    whole.append({sum, count});
    ids = ids.subspan(count);
  }
  return whole;
}

void TokenDigest::append(TokenDigest next) {
  uint64_t power = kDigestBase;
  for (int64_t exponent = next.count; exponent > 0; exponent >>= 1, power *= power) {
    if ((exponent & 1) != 0) value *= power;
  }
  value += next.value;
  count += next.count;
}

}  // namespace backspool
