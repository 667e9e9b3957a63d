// The op table's rows for FP8, which some cards have, and the CPU as a reference.
#include <fmt/format.h>

#include <cmath>

#include "tests/kernels/arrays.h"
#include "tests/support/devices.h"

namespace backspool {
namespace {

constexpr DType kE4m3 = DType::float8_e4m3, kE5m2 = DType::float8_e5m2;

class Float8 : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (device().info().is_gpu && !device().info().has_float8) GTEST_SKIP() << "it has no FP8";
  }
  static DType wide_type() { return device().info().is_gpu ? DType::bfloat16 : DType::float32; }
  static kernel::Float8Target target(Arrays& a, DType dtype, int64_t count, double range,
                                     bool has_rows = true) {
    return {has_rows ? a.blank(dtype, count) : Out(), a.blank(dtype, count), a.floats(1),
            a.holding(DType::float32, {range, 0}).as<float>()};
  }
};
TEST_ON_EVERY_DEVICE(Float8);

TEST_P(Float8, Quantize) {
  for (const auto& [rows, columns] : {std::pair{16, 16}, {128, 64}, {272, 208}}) {
    // The ranges are right, unknown, and so small that most values saturate.
    for (const double range : {5.0, 0.0, 0.01}) {
      for (const DType dtype : {kE4m3, kE5m2}) {
        SCOPED_TRACE(fmt::format("{} x {}, range {}, {}", rows, columns, range, name_of(dtype)));
        Arrays a(device(), wide_type(), 0);
        const int64_t count = int64_t{rows} * columns;
        a.check(kernel::Quantize{a.random(count), target(a, dtype, count, range, rows != 128), rows,
                                 columns});
      }
    }
  }
  for (const double value : {0.0, 1e30, double{INFINITY}}) {
    Arrays a(device(), wide_type(), 0);
    a.check(kernel::Quantize{a.holding(a.type, std::vector(256, value)), target(a, kE4m3, 256, 2),
                             16, 16});
  }
}

TEST_P(Float8, Activation) {
  for (const Activation kind : {Activation::gelu_tanh, Activation::gelu_erf, Activation::swiglu}) {
    for (const bool is_backward : {false, true}) {
      SCOPED_TRACE(fmt::format("activation {}, backward {}", static_cast<int>(kind), is_backward));
      Arrays a(device(), wide_type(), 0);
      const int64_t rows = 144, hidden = 80, wide = hidden * inputs_per_output(kind);
      const Out pre = a.random(rows * wide, 2),
                dout = is_backward ? a.random(rows * hidden) : Out();
      a.check(
          kernel::QuantizedActivation{
              pre, dout, dout, is_backward ? pre : Out(), target(a, kE4m3, rows * hidden, 20),
              is_backward ? target(a, kE5m2, rows * wide, 9) : kernel::Float8Target(), rows, hidden,
              kind},
          1.5);
    }
  }
}

TEST_P(Float8, Products) {
  for (const auto& [m, n, k] : {std::array<int64_t, 3>{16, 16, 16}, {272, 144, 528}}) {
    for (const int form : {0, 1, 2}) {
      SCOPED_TRACE(fmt::format("form {} of {} x {} x {}", form, m, n, k));
      Arrays a(device(), wide_type(), 0);
      const auto step = [&](double value) {
        return a.holding(DType::float32, {value}).as<float>();
      };
      const Target c = form == 2 ? a.gradient(m * n, true) : Target{a.random(m * n), form == 1};
      a.check(kernel::Matmul{a.random(form == 0 ? kE4m3 : kE5m2, m * k, 8),
                             a.random(kE4m3, n * k, 4), form == 0 ? a.random(n) : Out(), c, m, n, k,
                             false, true, step(0.125), step(0.0625)},
              2);
    }
  }
}

}  // namespace
}  // namespace backspool
