#include "framework/backends/cpu/panels/layout.h"

#include <omp.h>

#include <cstring>
#include <vector>

#include "framework/core/quantize.h"

namespace backspool::cpu::panels {
namespace {

/// Calls `move(place in a row's step, place in the panel's step, unit, bits to flip)` for each unit
/// of one output.
template <class Move>
void for_each_unit(DType dtype, int64_t output, Move move) {
  const int64_t end = bytes_of(dtype, kDepth);
  const int64_t halves = dtype == DType::float16 ? end : is_quantized(dtype) ? 2 : 0;
  const uint32_t flipped = dtype == DType::q8_0 ? 0x80808080 : 0;
  for (int64_t at = 0; at < halves; at += 2) move(at, at * kWidth + output * 2, uint16_t{0});
  for (int64_t at = halves; at < end; at += 4) move(at, at * kWidth + output * 4, flipped);
}

template <class Unit>
void copy_unit(const char* from, char* to, Unit flipped) {
  Unit unit;
  std::memcpy(&unit, from, sizeof unit);
  unit ^= flipped;
  std::memcpy(to, &unit, sizeof unit);
}

}  // namespace

void interleave_panel(In from, int64_t stride, int64_t rows, int64_t steps, char* to) {
  const int64_t size = step_bytes(from.dtype);
  if (rows < kWidth) std::memset(to, 0, steps * size);
  for (int64_t step = 0; step < steps; ++step, to += size) {
    for (int64_t r = 0; r < rows; ++r) {
      const char* row = from.as<char>() + r * stride + step * size / kWidth;
      for_each_unit(from.dtype, r, [&](int64_t plain, int64_t place, auto flipped) {
        copy_unit(row + plain, to + place, flipped);
      });
    }
  }
}

void interleave(Out matrix, int64_t rows, int64_t columns) {
  const int64_t stride = bytes_of(matrix.dtype, columns), size = kWidth * stride;
  std::vector<char> copies(omp_get_max_threads() * size);
#pragma omp parallel for
  for (int64_t panel = 0; panel < rows / kWidth; ++panel) {
    char* copy = copies.data() + omp_get_thread_num() * size;
    char* place = matrix.as<char>() + panel * size;
    std::memcpy(copy, place, size);
    interleave_panel({copy, matrix.dtype}, stride, kWidth, columns / kDepth, place);
  }
}

void read_row(In matrix, int64_t row, int64_t columns, float* to) {
  const DType dtype = matrix.dtype;
  const auto widen = is_quantized(dtype) ? dequantize : convert_on_host;
  if (!matrix.is_interleaved)
    return widen({matrix.as<char>() + bytes_of(dtype, row * columns), dtype}, {to}, columns);
  const char* step = matrix.as<char>() + bytes_of(dtype, row / kWidth * kWidth * columns);
  for (int64_t at = 0; at < columns; at += kDepth, step += step_bytes(dtype)) {
    alignas(float) char run[kDepth * sizeof(float)];
    for_each_unit(dtype, row % kWidth, [&](int64_t plain, int64_t place, auto flipped) {
      copy_unit(step + place, run + plain, flipped);
    });
    widen({run, dtype}, {to + at}, kDepth);
  }
}

}  // namespace backspool::cpu::panels
