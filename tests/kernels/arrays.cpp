#include "tests/kernels/arrays.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "framework/backends/backend.h"
#include "framework/core/half.h"

namespace backspool {
namespace {

constexpr int64_t kGuard = 128;
constexpr float kGuardValue = -7168;  // Exact in every type.

std::vector<double> downloaded(const Tensor& tensor) {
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
      return 0;
  }
  __builtin_unreachable();
}

}  // namespace

double rounded(double value, DType dtype) {
  if (dtype == DType::int32) return value;
  visit_float_type(dtype, [&]<class T>(T) {
    value = static_cast<float>(static_cast<T>(static_cast<float>(value)));
  });
  return value;
}

Out Arrays::holding(DType dtype, const std::vector<double>& values) {
  const Tensor whole = Tensor::full(device_, {std::ssize(values) + 2 * kGuard}, kGuardValue, dtype);
  const Array& array = arrays_.emplace_back(
      Array{whole, whole.view(kGuard + offset_, {std::ssize(values)}), values});
  upload(array);
  return array.inside;
}

void Arrays::upload(const Array& array) {
  const Tensor& to = array.inside;
  for (double& value : array.values) value = rounded(value, to.dtype());
  if (to.dtype() == DType::int32) {
    to.upload(std::vector<int32_t>(array.values.begin(), array.values.end()).data());
  } else {
    std::vector<float> narrow(array.values.size());
    convert_on_host({std::vector<float>(array.values.begin(), array.values.end()).data()},
                    {narrow.data(), to.dtype()}, to.count());
    to.upload(narrow.data());
  }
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

void Arrays::check(const kernel::Any& kernel, double roundings) {
  launch(device_, kernel);
  run_reference(kernel, *this);
  for (size_t index = 0; index < arrays_.size(); ++index) {
    const auto& [whole, inside, expected] = arrays_[index];
    std::vector<double> got = downloaded(whole);
    double squares = 0;
    for (const double value : expected) squares += std::isnan(value) ? 0 : value * value;
    const double typical = std::sqrt(squares / static_cast<double>(expected.size()));
    // A float32 result of more than one rounding has been through the activations' type.
    const double unit =
        inside.dtype() == DType::int32
            ? 0
            : std::max(unit_error(inside.dtype()), roundings > 1 ? unit_error(type) : 0);
    for (size_t i = 0; i < expected.size(); ++i) {
      const double value = std::exchange(got[kGuard + offset_ + i], kGuardValue);
      if (std::isnan(expected[i]) || value == expected[i] ||
          std::abs(value - expected[i]) <= roundings * unit * (std::abs(expected[i]) + typical))
        continue;
      FAIL() << "array " << index << ", element " << i << " of " << expected.size() << " is "
             << value << ", not " << expected[i] << " (typical size " << typical << ")";
    }
    ASSERT_EQ(std::ranges::count(got, kGuardValue), std::ssize(got))
        << "a write outside array " << index;
  }
}

}  // namespace backspool
