// The quantiser, against GGUF's layouts and plain rounding.
#include "framework/quantization/quantize.h"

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

/// The squared error when a block's largest weight sets its scale.
double plain_error(std::span<const float> block, DType dtype) {
  const float largest = std::ranges::max(block, {}, [](float x) { return std::abs(x); });
  const float lowest = dtype == DType::q8_0 ? -127 : -8, highest = dtype == DType::q8_0 ? 127 : 7;
  const float scale = largest / lowest;
  double error = 0;
  for (const float x : block) {
    const float level = std::clamp(std::round(x / scale), lowest, highest);
    error += std::pow(x - level * static_cast<float>(Float16(scale)), 2);
  }
  return error;
}

TEST(Blocks, AreLaidOutAsInGguf) {
  std::vector<uint8_t> bytes(34, 0x88);
  bytes[0] = 0x00, bytes[1] = 0xb8;  // -0.5
  bytes[3] = 0xf0;
  std::vector<float> values(32);
  dequantize({bytes.data(), DType::q4_0}, {values.data()}, 32);
  std::vector<float> expected(32);
  expected[1] = 4, expected[17] = -3.5;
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
      double error = 0;
      for (size_t i = at; i < at + kBlockWidth; ++i) error += std::pow(values[i] - result[i], 2);
      const double plain = plain_error(std::span(values).subspan(at, kBlockWidth), dtype);
      ASSERT_LE(error, plain * 1.0001) << name_of(dtype) << " at " << at;
      ratios += error / plain;
    }
    EXPECT_LT(ratios / 1001, 0.93) << name_of(dtype);
  }
}

TEST(Blocks, KeepZerosAndShowWhatIsNotFinite) {
  std::vector<float> values(4 * kBlockWidth);
  values[32] = 1e-38F, values[70] = NAN, values[100] = INFINITY;
  for (const DType dtype : {DType::q8_0, DType::q4_0}) {
    const std::vector<float> result = through_blocks(values, dtype);
    EXPECT_EQ(std::count(result.begin(), result.begin() + 64, 0), 64);
    EXPECT_FALSE(std::isfinite(result[70]));
    EXPECT_FALSE(std::isfinite(result[100]));
  }
}

}  // namespace
}  // namespace backspool
