// The op table's rows for the CPU's products by panels: interleaved floats, blocks, and bfloat16.
// CTest runs them again under each BACKSPOOL_SIMD.
#include <fmt/format.h>
#include <gtest/gtest.h>
#include <omp.h>

#include <array>
#include <cmath>
#include <functional>

#include "framework/backends/backend.h"
#include "framework/backends/cpu/panels/engine.h"
#include "framework/backends/devices.h"
#include "framework/core/quantize.h"
#include "tests/kernels/arrays.h"

namespace backspool {
namespace {

constexpr std::array kWeightTypes = {DType::float32, DType::bfloat16, DType::float16, DType::q8_0,
                                     DType::q4_0};

/// As {m, n, k}. They end inside a group of rows, a tile, a band, a panel and a run of steps.
constexpr std::array<std::array<int64_t, 3>, 9> kProducts = {{{1, 32, 32},
                                                              {1, 352, 2112},
                                                              {3, 5, 64},
                                                              {8, 96, 576},
                                                              {17, 70, 96},
                                                              {33, 64, 544},
                                                              {70, 32, 2112},
                                                              {150, 300, 32},
                                                              {600, 64, 64}}};

Device& host() { return open_device("cpu"); }

/// Blocks of whole numbers from `lowest` to `highest`, with both in each, times a power of two. The
/// rounding that products may do, to 8 bits or to bfloat16, leaves such numbers as they are.
std::vector<double> exact_blocks(int64_t count, int lowest, int highest, uint64_t seed) {
  std::vector<double> values(count);
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t block = random_bits(seed, i / kBlockWidth);
    const int drawn = lowest + static_cast<int>(random_bits(block, i) % (highest - lowest + 1));
    const int64_t place = (i + block % 32) % kBlockWidth;
    const int level = place < 2 ? lowest : place < 4 ? highest : drawn;
    values[i] = std::ldexp(block % 3 == 0 ? -level : level, -7 - static_cast<int>(block >> 8 & 3));
  }
  return values;
}

/// A matrix as the reference has it, and as a kernel is given it.
struct TwoForms {
  TwoForms(Arrays& a, DType dtype, int64_t rows, int64_t columns, bool interleaves)
      : stored(Tensor::empty(host(), {rows, columns}, dtype)) {
    const int64_t count = rows * columns;
    plain = !is_quantized(dtype)   ? a.random(dtype, count)
            : dtype == DType::q8_0 ? a.holding(DType::float32, exact_blocks(count, -127, 127, 1))
                                   : a.holding(DType::float32, exact_blocks(count, -8, 7, 1));
    (is_quantized(dtype) ? quantize : convert_on_host)(plain, stored, count);
    stored.is_interleaved = interleaves && Backend::of(host()).interleave(stored, rows, columns);
  }

  Tensor stored;
  In plain;
};

void for_each_form(const std::function<void(DType, bool interleaves)>& body) {
  for (const DType dtype : kWeightTypes) {
    for (const bool interleaves : {false, true}) {
      SCOPED_TRACE(fmt::format("{}, interleaved {}", name_of(dtype), interleaves));
      if (interleaves || is_quantized(dtype)) body(dtype, interleaves);
    }
  }
}

TEST(Panels, Products) {
  for_each_form([](DType dtype, bool interleaves) {
    for (const auto& [m, n, k] : kProducts) {
      for (const int64_t start : {0, 1, 2}) {
        SCOPED_TRACE(fmt::format("{} x {} x {}, start {}", m, n, k, start));
        Arrays a(host(), DType::float32, start % 2);
        const TwoForms weights(a, dtype, n, k, interleaves);
        const kernel::Matmul plain{.a = a.holding(a.type, exact_blocks(m * k, -127, 127, 2)),
                                   .b = weights.plain,
                                   .bias = start == 1 ? a.random(n) : Out(),
                                   .c = a.gradient(m * n, start == 2),
                                   .m = m,
                                   .n = n,
                                   .k = k,
                                   .b_transposed = true};
        kernel::Matmul given = plain;
        given.b = weights.stored;
        a.check(given, plain, 1);
      }
    }
  });
}

// The other operand is not exact in 8 bits here, so rounding it would show.
TEST(Panels, WidenedBlocks) {
  for (const DType dtype : {DType::q8_0, DType::q4_0}) {
    for (const auto& [m, outputs, inputs] : kProducts) {
      SCOPED_TRACE(fmt::format("{} x {} x {} in {}", m, outputs, inputs, name_of(dtype)));
      Arrays a(host(), DType::float32, 0);
      TwoForms weights(a, dtype, outputs, inputs, false);
      weights.stored.widens_blocks = true;
      for (const bool is_forward : {true, false}) {
        const int64_t n = is_forward ? outputs : inputs, k = is_forward ? inputs : outputs;
        const kernel::Matmul plain{
            a.random(m * k), weights.plain, {}, a.gradient(m * n, m % 2 == 1), m, n, k,
            false,           is_forward};
        kernel::Matmul given = plain;
        given.b = weights.stored;
        a.check(given, plain, 1);
      }
    }
  }
}

TEST(Panels, MlpWithAnAdapter) {
  for_each_form([](DType dtype, bool interleaves) {
    for (const int64_t rows : {1, 7, 200}) {
      Arrays a(host(), DType::float32, 0);
      const TwoForms weights(a, dtype, 96, 64, interleaves);
      const kernel::MlpUp plain{
          .x = a.holding(a.type, exact_blocks(rows * 64, -127, 127, 2)),
          .weight = weights.plain,
          .bias = a.random(96),
          .out = a.blank(rows * 48),
          .rows = rows,
          .width = 64,
          .hidden = 48,
          .activation = Activation::swiglu,
          .adapter = {a.random(rows * 4),
                      kernel::Diagonal::whole(a.random(int64_t{96} * 4), 96, 4)}};
      kernel::MlpUp given = plain;
      given.weight = weights.stored;
      a.check(given, plain, 1);
    }
  });
}

TEST(Panels, Lookups) {
  for_each_form([](DType dtype, bool interleaves) {
    Arrays a(host(), DType::float32, 0);
    const TwoForms table(a, dtype, 64, 96, interleaves);
    kernel::Embedding plain{.ids = a.ints(60, 0, 80),
                            .table = table.plain,
                            .positions = a.random(table.plain.dtype, 30 * 96),
                            .out = a.blank(60 * 96)};
    plain.batch = 2;
    plain.length = 30;
    plain.width = 96;
    plain.table_rows = 64;
    plain.first_id = 8;
    kernel::Embedding given = plain;
    given.table = table.stored;
    a.check(given, plain, 1);
  });
}

/// Each operand is rounded to nearest, in each layout of a forward or a backward pass.
TEST(Panels, InBFloat16) {
  const bool has_instructions = cpu::panels::engine().all_bfloat16 != nullptr;
  std::vector sizes(kProducts.begin(), kProducts.end());
  sizes.insert(sizes.end(), {{1, 1, 1}, {19, 45, 17}, {67, 33, 1031}});
  for (const auto& [m, n, k] : sizes) {
    for (int layout = 0; layout < 4; ++layout) {
      SCOPED_TRACE(fmt::format("{} x {} x {}, layout {}", m, n, k, layout));
      Arrays a(host(), DType::float32, layout % 2);
      const auto as_multiplied = [&](In operand, int64_t count) -> In {
        std::vector<double> values(a.at(operand), a.at(operand) + count);
        return has_instructions ? a.holding(DType::bfloat16, values) : operand;
      };
      const TwoForms right(a, layout == 3 ? DType::float32 : DType::bfloat16, n, k, layout == 0);
      kernel::Matmul given{.a = a.random(m * k),
                           .b = right.stored,
                           .bias = layout == 0 ? a.random(n) : Out(),
                           .c = a.gradient(m * n, layout == 3),
                           .m = m,
                           .n = n,
                           .k = k,
                           .a_transposed = layout == 3,
                           .b_transposed = layout < 2};
      given.b.rounds_products = true;
      kernel::Matmul plain = given;
      plain.a = as_multiplied(given.a, m * k);
      plain.b = as_multiplied(right.plain, n * k);
      a.check(given, plain, 1);
    }
  }
}

std::vector<float> product_of(const std::vector<float>& x, const Tensor& weights) {
  const int64_t m = std::ssize(x) / weights.columns(), n = weights.rows();
  std::vector<float> y(m * n);
  launch(host(), kernel::Matmul{.a = {x.data()},
                                .b = weights,
                                .c = {{y.data()}},
                                .m = m,
                                .n = n,
                                .k = weights.columns(),
                                .b_transposed = true});
  return y;
}

std::vector<float> normal_floats(int64_t count) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = random_normal(3, i);
  return values;
}

TEST(Panels, ARowsBitsDependOnNeitherThreadsNorOtherRows) {
  const int usual = omp_get_max_threads();
  for_each_form([&](DType dtype, bool interleaves) {
    Arrays a(host(), DType::float32, 0);
    const TwoForms weights(a, dtype, 224, 2112, interleaves);
    const std::vector<float> x = normal_floats(200 * 2112), all = product_of(x, weights.stored);
    omp_set_num_threads(16);
    EXPECT_EQ(product_of(x, weights.stored), all);
    const std::vector<float> few = product_of({x.begin(), x.begin() + 13 * 2112}, weights.stored);
    omp_set_num_threads(usual);
    EXPECT_EQ(product_of({x.begin(), x.begin() + 2112}, weights.stored),
              std::vector(few.begin(), few.begin() + 224));
  });
}

TEST(Panels, RoundOrdinaryInputsClosely) {
  for (const DType dtype : {DType::q8_0, DType::q4_0}) {
    Arrays a(host(), DType::float32, 0);
    const TwoForms weights(a, dtype, 64, 256, true);
    Tensor exact = Tensor::empty(host(), {64, 256});
    exact.upload(weights.plain.data);
    std::vector<float> x = normal_floats(8 * 256);
    std::fill_n(x.begin(), kBlockWidth, 0.0F);
    x.back() = NAN;
    const std::vector<float> got = product_of(x, weights.stored), wanted = product_of(x, exact);
    double errors = 0, squares = 0;
    for (int64_t i = 0; i < 7 * 64; ++i) {
      errors += std::pow(got[i] - wanted[i], 2);
      squares += std::pow(wanted[i], 2);
    }
    // A block's largest is about 2.4 deviations, and an error is uniform over 1 / 127 of that.
    EXPECT_LT(std::sqrt(errors / squares), 1.2 * 2.4 / 127 / std::sqrt(12));
    EXPECT_TRUE(std::isnan(got.back()));
  }
}

}  // namespace
}  // namespace backspool
