#include "framework/core/dtype.h"

#include <cstring>

#include "framework/core/error.h"
#include "framework/core/half.h"

namespace backspool {

std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::float32:
      return "float32";
    case DType::bfloat16:
      return "bfloat16";
    case DType::float16:
      return "float16";
    case DType::int32:
      return "int32";
    case DType::float8_e4m3:
      return "float8_e4m3fn";
    case DType::float8_e5m2:
      return "float8_e5m2";
    case DType::q8_0:
      return "q8_0";
    case DType::q4_0:
      return "q4_0";
    case DType::mxfp4:
      return "mxfp4";
  }
  __builtin_unreachable();
}

void convert_on_host(In from, Out to, int64_t count) {
  if (count == 0) return;
  if (from.dtype == to.dtype) {
    std::memcpy(to.data, from.data, bytes_of(to.dtype, count));
    return;
  }
  require(from.dtype != DType::int32 && to.dtype != DType::int32,
          "convert: {} to {} is not defined", name_of(from.dtype), name_of(to.dtype));
  visit_float_type(from.dtype, [&]<class From>(From) {
    visit_float_type(to.dtype, [&]<class To>(To) {
      for (int64_t i = 0; i < count; ++i) {
        From value;  // A mapped file may hold its elements at any address.
        std::memcpy(&value, from.as<char>() + i * sizeof(From), sizeof(From));
        to.as<To>()[i] = To(static_cast<float>(value));
      }
    });
  });
}

}  // namespace backspool
