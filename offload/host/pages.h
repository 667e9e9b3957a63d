#pragma once

#include <sys/mman.h>

#include <memory>

#include "framework/core/error.h"

namespace backspool::offload {

/// Zeros in whole pages, which take memory only once they are touched.
inline std::shared_ptr<float> map_floats(int64_t count) {
  const size_t bytes = std::max<int64_t>(count, 1) * sizeof(float);
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED)
    throw OutOfMemory(fmt::format("the host has no room for {} bytes", bytes));
  madvise(pages, bytes, MADV_HUGEPAGE);
  return {static_cast<float*>(pages), [bytes](float* start) { munmap(start, bytes); }};
}

}  // namespace backspool::offload
