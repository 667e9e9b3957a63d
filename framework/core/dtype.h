// Element types, and pointers that carry one.
#pragma once

#include <cstdint>
#include <string_view>

#include "framework/core/portable.h"

namespace backspool {

/// The two FP8 types are only ever the operands of a product. The last three are for frozen
/// weight matrices: blocks of kBlockWidth small numbers with a scale (core/blocks.h).
enum class DType : uint8_t {
  float32,
  bfloat16,
  float16,
  int32,
  float8_e4m3,
  float8_e5m2,
  q8_0,
  q4_0,
  mxfp4
};

constexpr int64_t kBlockWidth = 32;

BACKSPOOL_PORTABLE constexpr bool is_quantized(DType dtype) {
  return dtype == DType::q8_0 || dtype == DType::q4_0 || dtype == DType::mxfp4;
}

/// The bytes of one element, or 0 where elements come only in blocks.
BACKSPOOL_PORTABLE constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::bfloat16:
    case DType::float16:
      return 2;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::float8_e4m3:
    case DType::float8_e5m2:
      return 1;
    case DType::q8_0:
    case DType::q4_0:
    case DType::mxfp4:
      return 0;
  }
  __builtin_unreachable();
}

/// The bytes of `count` elements, which must be whole blocks in a type that has them.
BACKSPOOL_PORTABLE constexpr int64_t bytes_of(DType dtype, int64_t count) {
  if (!is_quantized(dtype)) return count * size_of(dtype);
  return count / kBlockWidth * (dtype == DType::q8_0 ? 34 : 18);
}

/// The name that PyTorch and config files use, such as "bfloat16".
std::string_view name_of(DType dtype);

/// Elements that a kernel reads. An optional input is absent when `data` is null.
struct In {
  const void* data = nullptr;
  DType dtype = DType::float32;
  bool is_settled = false;  ///< No queued work writes to it, so a kernel may read it early.
  // These three are of a product's right operand.
  bool is_interleaved = false;  ///< It is in the layout that `Backend::interleave` left.
  /// A CPU with bfloat16 instructions rounds both operands to that type. Sums stay float32.
  bool rounds_products = false;
  /// A CPU multiplies blocks as the floats that they stand for, and does not round the other
  /// operand to 8 bits. They cannot be interleaved there.
  bool widens_blocks = false;

  BACKSPOOL_PORTABLE explicit operator bool() const { return data != nullptr; }
  template <class T>
  BACKSPOOL_PORTABLE const T* as() const {
    return static_cast<const T*>(data);
  }
  /// Moves past some elements, unless it is absent.
  BACKSPOOL_PORTABLE void skip(int64_t count) {
    if (data != nullptr) data = as<char>() + bytes_of(dtype, count);
  }
};

/// Elements that a kernel writes. An optional output is absent when `data` is null.
struct Out {
  void* data = nullptr;
  DType dtype = DType::float32;

  BACKSPOOL_PORTABLE explicit operator bool() const { return data != nullptr; }
  BACKSPOOL_PORTABLE operator In() const { return {data, dtype}; }
  template <class T>
  BACKSPOOL_PORTABLE T* as() const {
    return static_cast<T*>(data);
  }
  BACKSPOOL_PORTABLE void skip(int64_t count) {
    if (data != nullptr) data = as<char>() + bytes_of(dtype, count);
  }
};

/// An output that is overwritten or added to. Gradients are written this way, so that they need
/// neither a zeroing pass nor a separate addition.
struct Target : Out {
  bool accumulate = false;
};

/// Converts `count` floating-point elements in host memory, rounding to nearest even.
void convert_on_host(In from, Out to, int64_t count);

}  // namespace backspool
