// Runs each kernel of an xclbin on random numbers, on every card, and compares with the host.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace backspool::offload {

struct KernelCheck {
  std::string kernel;
  int64_t differences = 0;  ///< Numbers that are not the host's,
  int64_t flushed = 0;      ///< apart from these subnormal ones, which a card makes 0.
};

/// Refuses a binary that has none of our kernels.
std::vector<KernelCheck> check_kernels(const std::string& xclbin);

}  // namespace backspool::offload
