// The numbers within a range, as a regular expression.
#pragma once

#include <cmath>
#include <string>

namespace backspool {

struct NumberBound {
  long double value = 0;  ///< This holds any 64-bit integer exactly.
  bool is_exclusive = false;
};

struct NumberRange {
  NumberBound low{-HUGE_VALL}, high{HUGE_VALL};
  bool is_integer = false;

  bool has(long double value) const {
    return (low.is_exclusive ? value > low.value : value >= low.value) &&
           (high.is_exclusive ? value < high.value : value <= high.value);
  }
};

/// Empty if there are none. At most 19 digits come before the point, or one more than the bound
/// nearer to 0 has. Only a number without bounds may have an exponent.
std::string numbers_pattern(const NumberRange& range);

}  // namespace backspool
