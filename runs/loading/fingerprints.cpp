#include "runs/loading/fingerprints.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "framework/core/shape.h"

namespace backspool {

std::string whole_fingerprint(const SafetensorsReader& files, const Json& config) {
  // The threads share a few pieces at a time, so that the files never take much memory.
  constexpr int64_t kPiece = 1 << 20, kAtOnce = 64 * kPiece;
  uint64_t hash = checksum(config.dump());
  for (const auto& [name, entry] : files.entries()) {
    hash = checksum(fmt::format("{} {} {}", name, entry.type, entry.sizes), hash);
    for (int64_t first = 0; first < std::ssize(entry.bytes); first += kAtOnce) {
      const std::string_view part = entry.bytes.substr(first, kAtOnce);
      std::vector<uint64_t> sums(ceil_div(std::ssize(part), kPiece));
#pragma omp parallel for if (sums.size() > 1)
      for (size_t i = 0; i < sums.size(); ++i) sums[i] = checksum(part.substr(i * kPiece, kPiece));
      hash = checksum({reinterpret_cast<const char*>(sums.data()), 8 * sums.size()}, hash);
      entry.file->release_pages();
    }
  }
  return fmt::format("2:{:016x}", hash);
}

std::string sampled_fingerprint(const SafetensorsReader& files) {
  uint64_t hash = 0;
  for (const auto& [key, entry] : files.entries()) {
    const size_t part = std::min<size_t>(entry.bytes.size(), 1 << 16);  // Of each end.
    hash = checksum(entry.bytes.substr(entry.bytes.size() - part),
                    checksum(entry.bytes.substr(0, part), hash));
    entry.file->release_pages();
  }
  return fmt::format("{:016x}", hash);
}

}  // namespace backspool
