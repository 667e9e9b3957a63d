// The quantiser, against GGUF's layouts and plain rounding.
#include "framework/core/quantize.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <span>
#include <vector>

#include "framework/core/half.h"

namespace backspool {
namespace {

std::vector<float> through_blocks(const std::vector<float>& values, DType dtype) {
  std::vector<uint8_t> blocks(bytes_of(dtype, std::ssize(values)));
  quantize({values.data()}, {blocks.data(), dtype}, std::ssize(values));
  std::vector<float> result(values.size());
  dequantize({blocks.data(), dtype}, {result.data()}, std::ssize(values));
  return result;
}

/// With the scale that a block's largest weight sets.
std::vector<float> plainly_rounded(std::span<const float> block, DType dtype) {
  const float largest = std::ranges::max(block, {}, [](float x) { return std::abs(x); });
  const float lowest = dtype == DType::q8_0 ? -127 : -8, highest = dtype == DType::q8_0 ? 127 : 7;
  const float scale = largest / lowest;
  std::vector<float> result;
  for (const float x : block)
    result.push_back(std::clamp(std::round(x / scale), lowest, highest) *
                     static_cast<float>(Float16(scale)));
  return result;
}

double squared_error(std::span<const float> block, const float* rounded, bool is_weighted) {
  double mean = 0, error = 0;
  for (const double x : block) mean += x * x / kBlockWidth;
  for (const double x : block)
    error += (is_weighted ? x * x + mean : 1) * std::pow(x - *rounded++, 2);
  return error;
}

TEST(Blocks, AreLaidOutAsInGguf) {
  std::vector<uint8_t> bytes(34, 0x88);
  bytes[0] = 0x00;
  bytes[1] = 0xb8;  // -0.5
  bytes[3] = 0xf0;
  std::vector<float> values(32);
  dequantize({bytes.data(), DType::q4_0}, {values.data()}, 32);
  std::vector<float> expected(32);
  expected[1] = 4;
  expected[17] = -3.5;
  EXPECT_EQ(values, expected);
  dequantize({bytes.data(), DType::q8_0}, {values.data()}, 32);
  expected.assign(32, 60);
  expected[1] = 8;
  EXPECT_EQ(values, expected);
}

TEST(Blocks, AreNearerThanPlainRounding) {
  std::mt19937 random(1);
  std::student_t_distribution<float> heavy_tailed(6);
  std::vector<float> values(1001 * kBlockWidth);
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = std::ldexp(heavy_tailed(random), -static_cast<int>(i / kBlockWidth % 8));
  for (const DType dtype : {DType::q8_0, DType::q4_0}) {
    const std::vector<float> result = through_blocks(values, dtype);
    double ratios = 0;
    for (size_t at = 0; at < values.size(); at += kBlockWidth) {
      const auto block = std::span(values).subspan(at, kBlockWidth);
      const std::vector<float> plain = plainly_rounded(block, dtype);
      const auto ratio = [&](bool is_weighted) {
        return squared_error(block, &result[at], is_weighted) /
               squared_error(block, plain.data(), is_weighted);
      };
      ASSERT_LE(ratio(true), 1.0001) << name_of(dtype) << " at " << at;
      ratios += ratio(false);
    }
    EXPECT_LT(ratios / 1001, 1) << name_of(dtype);
  }
}

TEST(Blocks, KeepZerosAndShowWhatIsNotFinite) {
  std::vector<float> values(4 * kBlockWidth);
  values[32] = 1e-38F;
  values[70] = NAN;
  values[100] = INFINITY;
  for (const DType dtype : {DType::q8_0, DType::q4_0}) {
    const std::vector<float> result = through_blocks(values, dtype);
    EXPECT_EQ(std::count(result.begin(), result.begin() + 64, 0), 64);
    EXPECT_FALSE(std::isfinite(result[70]));
    EXPECT_FALSE(std::isfinite(result[100]));
  }
}

}  // namespace
}  // namespace backspool
