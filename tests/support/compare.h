// Comparisons for EXPECT_TRUE, whose failures fit on a line.
#pragma once

#include <gtest/gtest.h>

#include <span>

namespace backspool {

/// Whether every |got - expected| <= absolute + relative * |expected|. NaN is close to nothing.
testing::AssertionResult all_close(std::span<const float> got, std::span<const float> expected,
                                   double absolute, double relative = 0);

testing::AssertionResult same_bits(std::span<const float> got, std::span<const float> expected);

/// The Euclidean norm of got - expected over that of `expected`; infinite if the sizes differ.
double relative_error(std::span<const float> got, std::span<const float> expected);

}  // namespace backspool
