#include "framework/backends/cpu/scratch.h"

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>

namespace backspool::cpu {

float* thread_buffer(int64_t count) {
  // In huge pages, a packed block is contiguous in the cache and never evicts part of itself.
  constexpr int64_t kHugePage = 2 << 20;
  thread_local std::unique_ptr<void, decltype(&std::free)> buffer(nullptr, std::free);
  thread_local int64_t capacity = 0;
  if (count * 4 > capacity) {
    capacity = round_up(count * 4, kHugePage);
    buffer.reset(std::aligned_alloc(kHugePage, capacity));
    if (!buffer) throw std::bad_alloc();
    madvise(buffer.get(), capacity, MADV_HUGEPAGE);
  }
  return static_cast<float*>(buffer.get());
}

}  // namespace backspool::cpu
