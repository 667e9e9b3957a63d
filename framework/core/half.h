// The two 16-bit float types on the host. Both widen exactly and round to nearest even.
#pragma once

#include <bit>
#include <cstdint>

#include "framework/core/dtype.h"
#include "framework/core/error.h"

namespace backspool {

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const bool is_nan = (wide & 0x7fffffffU) > 0x7f800000U;
    bits = (is_nan ? wide | 0x400000U : wide + 0x7fffU + ((wide >> 16) & 1U)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  explicit Float16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const uint32_t size = wide & 0x7fffffffU;
    uint32_t narrow = 0;
    if (size >= 0x47800000U) {  // 65536 or more, infinity, or NaN.
      narrow = size > 0x7f800000U ? 0x7e00U : 0x7c00U;
    } else if (size <
               0x38800000U) {  // Subnormal: adding 0.5 leaves the rounded bits at the bottom.
      narrow = std::bit_cast<uint32_t>(std::bit_cast<float>(size) + 0.5F) - 0x3f000000U;
    } else {
      narrow = (size - (112U << 23) + 0xfffU + ((size >> 13) & 1U)) >> 13;
    }
    bits = narrow | ((wide >> 16) & 0x8000U);
  }
  explicit operator float() const {
    const uint32_t shifted = (bits & 0x7fffU) << 13;
    const uint32_t size = shifted >= 0x0f800000U
                              ? shifted | 0x7f800000U
                              : std::bit_cast<uint32_t>(std::bit_cast<float>(shifted) * 0x1p112F);
    return std::bit_cast<float>(size | ((bits & 0x8000U) << 16));
  }
};

/// Calls `visitor` with a value of the host type that holds `dtype`.
template <class Visitor>
void visit_float_type(DType dtype, Visitor&& visitor) {
  switch (dtype) {
    case DType::float32:
      return visitor(float{});
    case DType::bfloat16:
      return visitor(BFloat16{});
    case DType::float16:
      return visitor(Float16{});
    case DType::int32:
    case DType::float8_e4m3:
    case DType::float8_e5m2:
    case DType::q8_0:
    case DType::q4_0:
    case DType::mxfp4:
      fail("the host does not compute in {}", name_of(dtype));
  }
}

}  // namespace backspool
