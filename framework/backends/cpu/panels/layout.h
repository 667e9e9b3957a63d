// How the CPU lays out the operands of a product x W^T, so that a vector holds many outputs and no
// sum ever crosses its lanes.
//
// W is cut into panels of kWidth outputs, and each panel into steps of kDepth inputs. Within a
// step, the outputs' rows take turns, one unit each. A unit is what one lane of a multiply-add
// consumes:
//
//   float32, float16   one weight
//   bfloat16           two weights
//   blocks             first the block's scale, and then four of its bytes at a time. q8_0's levels
//                      are raised by 128, since x86 multiplies unsigned bytes by signed ones.
//
// A panel has the size of the rows that it came from, so a matrix is interleaved where it lies.
// x is cut into bands of kBand rows, in which the rows take turns a step at a time.
#pragma once

#include <cstdint>

#include "framework/core/dtype.h"

namespace backspool::cpu::panels {

constexpr int64_t kWidth = 32, kDepth = kBlockWidth, kBand = 64;

constexpr int64_t step_bytes(DType weights) { return bytes_of(weights, kWidth * kDepth); }

/// The products with these are of integers. MXFP4 is how a model is published, so x stays exact.
constexpr bool has_integers(DType weights) {
  return weights == DType::q8_0 || weights == DType::q4_0;
}

/// One step of a row of x, rounded for an integer product.
struct RoundedStep {
  int8_t levels[kDepth];
  float scale;
  int32_t offset;  ///< Cancels what the weights' levels were raised by.
};

constexpr bool can_interleave(int64_t rows, int64_t columns) {
  return rows % kWidth == 0 && columns % kDepth == 0;
}

/// Writes `steps` steps of a panel, from `rows` rows that are `stride` bytes apart. Any outputs
/// beyond those get zeros.
void interleave_panel(In from, int64_t stride, int64_t rows, int64_t steps, char* to);

/// Interleaves a whole matrix in place.
void interleave(Out matrix, int64_t rows, int64_t columns);

/// Widens one row of a matrix, which may be interleaved or of blocks.
void read_row(In matrix, int64_t row, int64_t columns, float* to);

}  // namespace backspool::cpu::panels
