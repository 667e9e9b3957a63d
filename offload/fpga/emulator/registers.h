// What the emulated card and its xclbin agree on.
#pragma once

#include <array>

namespace backspool::emulator {

/// In the order of their compute units.
[[maybe_unused]] constexpr std::array kKernels = {"adam",      "sgd",      "adagrad",
                                                  "topk_adam", "topk_sgd", "topk_adagrad"};

/// Every kernel takes the addresses of its buffers, and then scalars of four bytes.
constexpr int kBuffers = 5, kArguments = 17;

/// Where an argument lies in a kernel's control registers, in bytes.
constexpr int register_of(int argument) { return 0x10 + 8 * argument; }

}  // namespace backspool::emulator
