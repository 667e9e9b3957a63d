// The routines that multiply panels, for each family of instructions. Highway has no words for
// most of those instructions, so they are chosen here.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "framework/backends/cpu/panels/layout.h"

namespace backspool::cpu::panels {

/// c = start + x W^T, for some steps of one panel and of the rows of x that meet it.
struct Job {
  const char* left;  ///< The first band, from its step 0.
  int64_t band_bytes;
  int64_t first_step, steps;
  const char* right;  ///< The panel, from `first_step` on.
  const char* next;   ///< The next job's, to prefetch. Optional.
  int64_t rows, columns;
  float* c;
  int64_t c_row;
  const float* start;  ///< May be `c` itself, a bias (with a stride of 0), or null.
  int64_t start_row;
};
using Routine = void (*)(const Job&);

/// Part of a float32 or bfloat16 matrix. Line i is a row of x or of W, and its element p is at
/// i * line + p * element. One of the two strides is 1.
struct Lines {
  In data;
  int64_t line, element, count, depth;
};

struct Engine {
  std::string_view name;   ///< As BACKSPOOL_SIMD spells it.
  std::string_view extra;  ///< What it has beyond plain vectors, for people.
  bool is_supported = false;
  Routine float32, bfloat16, float16, mxfp4;  ///< For x in float32, by the weights' type.
  Routine q8_0, q4_0;                         ///< For x in RoundedSteps.
  int64_t most_steps = 64;  ///< Of a job with many rows, so that its panel stays in the cache.

  // The rest are null without bfloat16 instructions. Depths are padded with zeros to whole steps.
  Routine all_bfloat16 = nullptr;
  void (*round_band)(const Lines& x, char* to) = nullptr;
  void (*round_panel)(const Lines& weights, char* to) = nullptr;
  /// Only where many rows are faster through bfloat16 than through integers.
  void (*expand_blocks)(In panel, int64_t steps, char* to) = nullptr;
};

/// The best that this processor has, or the best up to the one that BACKSPOOL_SIMD names.
const Engine& engine();
/// The same, but it reads the variable on every call. Both throw an InputError for an unknown name.
const Engine& choose_engine();

Engine portable_engine();
/// The others of this architecture, the best first.
std::vector<Engine> native_engines();

}  // namespace backspool::cpu::panels
