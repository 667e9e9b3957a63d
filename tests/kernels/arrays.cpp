#include "tests/kernels/arrays.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "framework/backends/backend.h"
#include "framework/core/half.h"

namespace backspool {
namespace {

constexpr int64_t kGuard = 128;
constexpr float kGuardValue = -7168;  // Exact in every type but E4M3.

bool is_float8(DType dtype) { return size_of(dtype) == 1; }

/// As the OCP's specification of 8-bit floats defines it, for a finite number.
double from_float8(uint8_t bits, DType dtype) {
  const int mantissa = dtype == DType::float8_e4m3 ? 3 : 2, bias = mantissa == 3 ? 7 : 15;
  const int exponent = (bits & 0x7f) >> mantissa, fraction = bits & ((1 << mantissa) - 1);
  const double size = std::ldexp((exponent > 0 ? 1 << mantissa : 0) + fraction,
                                 std::max(exponent, 1) - bias - mantissa);
  return bits < 0x80 ? size : -size;
}

/// The nearest finite one.
uint8_t to_float8(double value, DType dtype) {
  const uint8_t last = dtype == DType::float8_e4m3 ? 0x7e : 0x7b;
  uint8_t bits = 0;
  while (bits < last &&
         2 * std::abs(value) > from_float8(bits, dtype) + from_float8(bits + 1, dtype))
    ++bits;
  return bits + (value < 0 ? 0x80 : 0);
}

void upload_values(const std::vector<double>& values, const Tensor& to) {
  if (to.dtype() == DType::int32) {
    to.upload(std::vector<int32_t>(values.begin(), values.end()).data());
  } else if (is_float8(to.dtype())) {
    std::vector<uint8_t> bytes(values.size());
    std::ranges::transform(values, bytes.begin(),
                           [&](double x) { return to_float8(x, to.dtype()); });
    to.upload(bytes.data());
  } else {
    std::vector<float> narrow(values.size());
    convert_on_host({std::vector<float>(values.begin(), values.end()).data()},
                    {narrow.data(), to.dtype()}, to.count());
    to.upload(narrow.data());
  }
}

std::vector<double> downloaded(const Tensor& tensor) {
  if (is_float8(tensor.dtype())) {
    std::vector<uint8_t> bytes(tensor.count());
    tensor.download(bytes.data());
    std::vector<double> values(bytes.size());
    std::ranges::transform(bytes, values.begin(),
                           [&](uint8_t x) { return from_float8(x, tensor.dtype()); });
    return values;
  }
  if (tensor.dtype() == DType::int32) {
    const std::vector<int32_t> ints = tensor.to_ints();
    return {ints.begin(), ints.end()};
  }
  const std::vector<float> floats = tensor.to_floats();
  return {floats.begin(), floats.end()};
}

/// One rounding, with room for the order of float32 sums.
double unit_error(DType dtype) {
  switch (dtype) {
    case DType::float32:
      return 3e-6;
    case DType::bfloat16:
      return 0x1p-8;
    case DType::float16:
      return 0x1p-11;
    case DType::int32:
    case DType::q8_0:  // Blocks are never written.
    case DType::q4_0:
    case DType::mxfp4:
      return 0;
    case DType::float8_e4m3:
      return 0x1p-4;
    case DType::float8_e5m2:
      return 0x1p-3;
  }
  __builtin_unreachable();
}

}  // namespace

double rounded(double value, DType dtype) {
  if (dtype == DType::int32) return value;
  if (is_float8(dtype)) return from_float8(to_float8(value, dtype), dtype);
  visit_float_type(dtype, [&]<class T>(T) {
    value = static_cast<float>(static_cast<T>(static_cast<float>(value)));
  });
  return value;
}

Out Arrays::holding(DType dtype, const std::vector<double>& values) {
  const Tensor whole = Tensor::empty(device_, {std::ssize(values) + 2 * kGuard}, dtype);
  upload_values(std::vector<double>(whole.count(), kGuardValue), whole);
  const Array& array = arrays_.emplace_back(
      Array{whole, whole.view(kGuard + offset_, {std::ssize(values)}), values});
  upload(array);
  return array.inside;
}

void Arrays::upload(const Array& array) {
  for (double& value : array.values) value = rounded(value, array.inside.dtype());
  upload_values(array.values, array.inside);
}

Out Arrays::random(DType dtype, int64_t count, double deviation, double mean) {
  std::vector<double> values(count);
  for (double& value : values) value = mean + deviation * random_normal(1, drawn_++);
  return holding(dtype, values);
}

Out Arrays::blank(DType dtype, int64_t count) {
  return holding(dtype, std::vector<double>(count, NAN));
}

int32_t* Arrays::ints(int64_t count, int64_t least, int64_t end) {
  std::vector<double> values(count);
  for (double& value : values)
    value =
        static_cast<double>(least + static_cast<int64_t>(random_bits(2, drawn_++) % (end - least)));
  return holding(DType::int32, values).as<int32_t>();
}

Target Arrays::gradient(int64_t count, bool accumulate) {
  return {accumulate ? random(DType::float32, count) : blank(DType::float32, count), accumulate};
}

Dropout Arrays::dropout(float rate, int64_t sequences) {
  return rate > 0 ? Dropout{rate, reinterpret_cast<uint32_t*>(ints(sequences, 0, INT32_MAX)), 5}
                  : Dropout{};
}

double* Arrays::at(const void* address) const {
  for (const Array& array : arrays_) {
    if (array.inside.data() == address) return array.values.data();
  }
  return nullptr;
}

void Arrays::prepare(const kernel::Any& kernel) {
  run_reference(kernel, *this);
  for (const Array& array : arrays_) upload(array);
}

void Arrays::check(const kernel::Any& kernel, const kernel::Any& equal, double roundings) {
  launch(device_, kernel);
  run_reference(equal, *this);
  for (size_t index = 0; index < arrays_.size(); ++index) {
    const auto& [whole, inside, expected] = arrays_[index];
    std::vector<double> got = downloaded(whole);
    const double guard = rounded(kGuardValue, inside.dtype());
    double squares = 0;
    for (const double value : expected) squares += std::isnan(value) ? 0 : value * value;
    const double typical = std::sqrt(squares / static_cast<double>(expected.size()));
    // A float32 result of more than one rounding has been through the activations' type.
    const double unit =
        inside.dtype() == DType::int32
            ? 0
            : std::max(unit_error(inside.dtype()), roundings > 1 ? unit_error(type) : 0);
    for (size_t i = 0; i < expected.size(); ++i) {
      const double value = std::exchange(got[kGuard + offset_ + i], guard);
      if (std::isnan(expected[i]) || value == expected[i] ||
          std::abs(value - expected[i]) <= roundings * unit * (std::abs(expected[i]) + typical))
        continue;
      FAIL() << "array " << index << ", element " << i << " of " << expected.size() << " is "
             << value << ", not " << expected[i] << " (typical size " << typical << ")";
    }
    ASSERT_EQ(std::ranges::count(got, guard), std::ssize(got)) << "a write outside array " << index;
  }
}

}  // namespace backspool
