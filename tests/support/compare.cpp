#include "tests/support/compare.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <cstdint>

namespace backspool {
namespace {

/// `excess` is positive for a wrong pair of elements, and larger for a worse one.
template <class Excess>
testing::AssertionResult compare_elements(std::span<const float> got,
                                          std::span<const float> expected, Excess excess) {
  if (got.size() != expected.size()) {
    return testing::AssertionFailure()
           << fmt::format("got {} elements, expected {}", got.size(), expected.size());
  }
  size_t wrong = 0;
  size_t worst = 0;
  double worst_excess = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    const double amount = excess(got[i], expected[i]);
    if (amount <= 0) continue;
    ++wrong;
    if (amount > worst_excess) {
      worst = i;
      worst_excess = amount;
    }
  }
  if (wrong == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << fmt::format("{} of {} wrong; element {} is {}, expected {}", wrong, got.size(), worst,
                        got[worst], expected[worst]);
}

}  // namespace

testing::AssertionResult all_close(std::span<const float> got, std::span<const float> expected,
                                   double absolute, double relative) {
  return compare_elements(got, expected, [&](double a, double b) {
    if (a == b) return 0.0;
    const double excess = std::abs(a - b) - absolute - relative * std::abs(b);
    return std::isnan(excess) ? HUGE_VAL : excess;
  });
}

testing::AssertionResult same_bits(std::span<const float> got, std::span<const float> expected) {
  return compare_elements(got, expected, [](float a, float b) {
    return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b) ? 0.0 : 1.0;
  });
}

double relative_error(std::span<const float> got, std::span<const float> expected) {
  if (got.size() != expected.size()) return HUGE_VAL;
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    const double exact = expected[i];
    error += (got[i] - exact) * (got[i] - exact);
    norm += exact * exact;
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

}  // namespace backspool
