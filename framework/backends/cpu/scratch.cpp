#include "framework/backends/cpu/scratch.h"

#include <sys/mman.h>

#include <cstdlib>
#include <memory>

#include "framework/core/error.h"

namespace backspool::cpu {

float* thread_buffer(int64_t count) {
  // In huge pages, a packed block is contiguous in the cache and never evicts part of itself.
  constexpr int64_t kHugePage = 2 << 20;
  thread_local std::unique_ptr<void, decltype(&std::free)> buffer(nullptr, std::free);
  thread_local int64_t capacity = 0;
  if (count * 4 > capacity) {
    const int64_t bytes = round_up(count * 4, kHugePage);
    void* larger = std::aligned_alloc(kHugePage, bytes);
    if (larger == nullptr)
      throw OutOfMemory(
          fmt::format("the host has no room for a kernel's {} bytes of scratch", bytes));
    buffer.reset(larger);
    capacity = bytes;
    madvise(buffer.get(), capacity, MADV_HUGEPAGE);
  }
  return static_cast<float*>(buffer.get());
}

}  // namespace backspool::cpu
