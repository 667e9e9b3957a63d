// Working memory for CPU kernels.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "framework/backends/cpu/cpu_backend.h"

namespace backspool::cpu {

/// Floats that all threads of one kernel share.
class SharedFloats {
 public:
  explicit SharedFloats(int64_t count) : memory_(backend().allocate(count * 4)) {}
  float* data() const { return static_cast<float*>(memory_.get()); }

 private:
  Memory memory_;
};

/// The calling thread's own buffer, grown if need be. Throws OutOfMemory, and then keeps the old
/// one.
float* thread_buffer(int64_t count);

/// Cuts the calling thread's own buffer into aligned parts of the given sizes. They last until
/// that thread calls this again.
template <class... Counts>
std::array<float*, sizeof...(Counts)> thread_floats(Counts... counts) {
  float* next = thread_buffer((round_up(counts, 16) + ...));
  return {std::exchange(next, next + round_up(counts, 16))...};
}

}  // namespace backspool::cpu
