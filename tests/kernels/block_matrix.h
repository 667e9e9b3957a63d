// Quantised weights for the op table.
#pragma once

#include <gtest/gtest.h>

#include <cmath>

#include "framework/backends/backend.h"
#include "framework/core/half.h"
#include "framework/core/quantize.h"
#include "tests/kernels/table.h"

namespace backspool {

struct BlockForm {
  DType dtype;
  bool is_interleaved;
};

/// Random blocks on a device, between blocks whose scales are NaN, and their values in float32.
class BlockMatrix {
 public:
  /// With `is_exact` the scales are powers of two, so that bfloat16 holds every weight.
  BlockMatrix(Device& device, Arrays& a, BlockForm form, int64_t rows, int64_t width,
              bool is_exact = false) {
    constexpr int64_t kMargin = 8 * kBlockWidth;
    const int64_t count = rows * width, each = bytes_of(form.dtype, kBlockWidth);
    const Tensor whole = Tensor::empty(device, {count + 2 * kMargin}, form.dtype);
    std::vector<uint16_t> halves(whole.bytes() / 2, 0xffff);
    uint16_t* first = halves.data() + bytes_of(form.dtype, kMargin) / 2;
    const double usual = (form.dtype == DType::q8_0 ? 0.01 : 0.2) / std::sqrt(width);
    for (int64_t i = 0; i < bytes_of(form.dtype, count) / 2; ++i) {
      first[i] = static_cast<uint16_t>(random_bits(3, i));
      if (i % (each / 2) != 0) continue;
      const double scale = usual * random_normal(4, i);
      const double power = std::copysign(std::exp2(std::logb(scale)), scale);
      first[i] = form.dtype == DType::mxfp4
                     ? BFloat16(static_cast<float>(std::abs(power))).bits
                     : Float16(static_cast<float>(is_exact ? power : scale)).bits;
    }
    whole.upload(halves.data());
    std::vector<float> values(count);
    dequantize({first, form.dtype}, {values.data()}, count);
    floats = a.holding(kFloat, {values.begin(), values.end()});
    blocks = whole.view(kMargin, {rows, width});
    blocks.is_settled = blocks.is_interleaved =
        form.is_interleaved && Backend::of(device).interleave(blocks, rows, width);
    EXPECT_EQ(blocks.is_interleaved, form.is_interleaved && rows % 8 == 0 && width % 64 == 0);
  }

  Tensor blocks;
  In floats;
};

}  // namespace backspool
