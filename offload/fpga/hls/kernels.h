// The FPGA kernels' interface, in the C++14 that Vitis HLS takes.
#pragma once

#include <cstdint>

/// One word of a 512-bit port: 16 floats, 32 bfloat16 weights, or 8 sparse entries.
struct alignas(64) Beat {
  uint32_t lane[16];
};

/// Updates `count` weights. `master`, `state1` and `state2` are three ports onto one record, whose
/// arrays are `stride` floats apart. A top-k kernel's `grads` are `entries` pairs of an index and a
/// value, in rising order. `out` gets the new weights, in bfloat16 if `narrow`. Buffers end on
/// whole beats, and what follows the last weight in `out` is unspecified.
#define BACKSPOOL_FPGA_KERNEL(name)                                                            \
  extern "C" void name(const Beat* grads, Beat* master, Beat* state1, Beat* state2, Beat* out, \
                       uint32_t count, uint32_t stride, uint32_t entries, uint32_t narrow,     \
                       float learning_rate, float beta1, float beta2, float eps,               \
                       float correction1, float correction2, float decay, float clip)

BACKSPOOL_FPGA_KERNEL(adam);
BACKSPOOL_FPGA_KERNEL(sgd);
BACKSPOOL_FPGA_KERNEL(adagrad);
BACKSPOOL_FPGA_KERNEL(topk_adam);
BACKSPOOL_FPGA_KERNEL(topk_sgd);
BACKSPOOL_FPGA_KERNEL(topk_adagrad);
