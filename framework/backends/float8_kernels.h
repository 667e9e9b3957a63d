// The contracts of the kernels that make FP8 operands. NVIDIA's cards have them, and the CPU has a
// reference. Their inputs are bfloat16, or there float32, with sizes that are multiples of 16 and
// addresses that are too.
#pragma once

#include <cmath>
#include <cstdint>

#include "framework/core/dtype.h"
#include "framework/core/layer_kinds.h"

namespace backspool::kernel {

/// Where an array x goes, as x / step. What does not fit saturates.
///
/// The step would best follow from x's largest magnitude, but that is known only once x has been
/// read. So it follows from that of the arrays that came before (delayed scaling).
struct Float8Target {
  static constexpr float kDecay = 0.9F;

  Out rows, transposed;   ///< Each is optional. They have one type.
  float* step = nullptr;  ///< Receives it. Optional.
  /// range[0] sets the step, and then becomes the larger of kDecay times itself and x's largest
  /// magnitude, if that is finite. range[1] is room to work in, and is 0 between calls.
  float* range = nullptr;

  BACKSPOOL_PORTABLE bool is_e5m2() const {
    return (rows ? rows : transposed).dtype == DType::float8_e5m2;
  }
  /// A power of two, which leaves room for x to outgrow `largest`: at least 3.5 times in E4M3, and
  /// 28 in E5M2, which has range to spare. Where all was 0 so far, it is a guess.
  BACKSPOOL_PORTABLE float step_for(float largest) const {
    int exponent = is_e5m2() ? -9 : 1;
    if (largest > 0x1p-100F) frexpf(largest, &exponent);
    return ldexpf(1, exponent - (is_e5m2() ? 11 : 7));
  }
};

struct Quantize {
  In x;
  Float8Target to;
  int64_t rows = 0, columns = 0;
};

/// out = activation(pre), and with `dout`, also dpre = activation'(pre) * dout. Each is rounded to
/// bfloat16 and then quantised, without going to memory in between.
struct QuantizedActivation {
  In pre;         ///< [rows, inputs_per_output * hidden]
  In dout;        ///< [rows, hidden]. Optional.
  Out out, dpre;  ///< Optional: the two in bfloat16. They may be `dout` and `pre`.
  Float8Target narrow_out, narrow_dpre;
  int64_t rows = 0, hidden = 0;
  Activation activation = Activation::gelu_tanh;
};

}  // namespace backspool::kernel
