// A number is compared with its bounds a digit at a time. It is tight against a bound for as long
// as their digits are the same.
#include "framework/grammar/numbers.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <vector>

#include "framework/core/error.h"

namespace backspool {
namespace {

constexpr size_t kUsualWholeDigits = 19, kMostWholeDigits = 40, kMostFractionDigits = 40;

/// Nothing matches no text at all, unlike the empty pattern.
using DigitPattern = std::optional<std::string>;

DigitPattern either_digits(const std::vector<std::string>& ways) {
  if (ways.empty()) return std::nullopt;
  return fmt::format("(?:{})", fmt::join(ways, "|"));
}

/// A bound that is not negative.
struct BoundDigits {
  explicit BoundDigits(NumberBound bound) : is_exclusive(bound.is_exclusive) {
    std::array<char, 400> room{};
    char* end = bound.value == std::floor(bound.value)
                    ? std::to_chars(room.begin(), room.end(), std::abs(bound.value),
                                    std::chars_format::fixed, 0)
                          .ptr
                    : std::to_chars(room.begin(), room.end(), static_cast<double>(bound.value),
                                    std::chars_format::fixed)
                          .ptr;
    digits.assign(room.data(), end);
    whole = std::min(digits.find('.'), digits.size());
    std::erase(digits, '.');
    if (digits.size() - whole > kMostFractionDigits)
      refuse("a minimum or maximum has more than {} decimals", kMostFractionDigits);
  }
  char at(size_t place) const { return place < digits.size() ? digits[place] : '0'; }
  bool is_zero_from(size_t place) const {
    return digits.find_first_not_of('0', place) == std::string::npos;
  }

  std::string digits;
  size_t whole = 0;  ///< How many come before the point.
  bool is_exclusive;
};

/// The numbers from `low` to `high` that have `whole` digits before the point.
struct DigitWalk {
  /// What may follow the first `place` digits.
  DigitPattern after(size_t place, bool at_low, bool at_high) const {
    if (!at_low && !at_high && place <= whole) {
      return (place < whole ? fmt::format("[0-9]{{{}}}", whole - place) : "") +
             (is_integer ? "" : R"((?:\.[0-9]{1,20}){0,1})");
    }
    if (place < whole) return digit(place, at_low, at_high);
    const bool may_end = (!at_low || (low.is_zero_from(place) && !low.is_exclusive)) &&
                         (!at_high || !high.is_zero_from(place) || !high.is_exclusive);
    const DigitPattern more = is_integer ? std::nullopt : digit(place, at_low, at_high);
    if (!more) return may_end ? DigitPattern("") : std::nullopt;
    return fmt::format("(?:{}{}){}", place == whole ? R"(\.)" : "", *more, may_end ? "{0,1}" : "");
  }

  /// The same, if it is at least one more digit.
  DigitPattern digit(size_t place, bool at_low, bool at_high) const {
    if (place >= whole && (!at_low || low.is_zero_from(place)) &&
        (!at_high || high.is_zero_from(place))) {
      const bool is_excluded = (at_low && low.is_exclusive) || (at_high && high.is_exclusive);
      if (at_high) return is_excluded ? std::nullopt : DigitPattern("0{1,20}");
      return is_excluded ? "0{0,20}[1-9][0-9]{0,20}" : "[0-9]{1,20}";
    }
    const char first = at_low ? low.at(place) : place == 0 ? '1' : '0';
    const char last = at_high ? high.at(place) : '9';
    std::vector<std::string> ways;
    const auto add = [&](int from, int to, bool stays_low, bool stays_high) {
      if (const DigitPattern rest =
              from <= to ? after(place + 1, stays_low, stays_high) : std::nullopt)
        ways.push_back(fmt::format("[{:c}-{:c}]{}", from, to, *rest));
    };
    if (first >= last) {
      add(first, last, at_low, at_high);
    } else {
      add(first, first, at_low, false);
      add(first + 1, last - 1, false, false);
      add(last, last, false, at_high);
    }
    return either_digits(ways);
  }

  const BoundDigits &low, &high;
  size_t whole;
  bool is_integer;
};

/// Of the range's numbers that are at least `floor`.
DigitPattern magnitudes(NumberBound low, NumberBound high, NumberBound floor, bool is_integer) {
  if (low.value < floor.value || (low.value == floor.value && floor.is_exclusive)) low = floor;
  if (low.value > high.value || std::isinf(low.value)) return std::nullopt;
  const BoundDigits from(low), to(std::isinf(high.value) ? low : high);
  if (from.whole > kMostWholeDigits)
    refuse("a minimum or maximum leaves only numbers of more than {} digits", kMostWholeDigits);
  const size_t most_digits = std::max(kUsualWholeDigits, from.whole + 1);
  const bool is_open = std::isinf(high.value) || to.whole > most_digits;
  std::vector<std::string> ways;
  for (size_t whole = from.whole; whole <= (is_open ? from.whole : to.whole); ++whole) {
    const DigitWalk walk{from, to, whole, is_integer};
    if (const DigitPattern way = walk.digit(0, whole == from.whole, !is_open && whole == to.whole))
      ways.push_back(*way);
  }
  if (is_open) {
    ways.push_back(fmt::format("[1-9][0-9]{{{},{}}}{}", from.whole, most_digits - 1,
                               is_integer ? "" : R"((?:\.[0-9]{1,20}){0,1})"));
  }
  return either_digits(ways);
}

/// A reader rounds a fraction to a double, and 1.00000000000000000001 is then not above 1. So an
/// exclusive bound becomes the next double towards `inside`. No fraction here rounds to 0.
/// A bound that no double holds, such as 2^63 - 1, moves inside too.
NumberBound safe_from_rounding(NumberBound bound, double inside) {
  const auto nearest = static_cast<double>(bound.value);
  if (bound.value == 0 || (!bound.is_exclusive && nearest == bound.value)) return bound;
  return {std::nextafter(nearest, inside)};
}

}  // namespace

std::string numbers_pattern(const NumberRange& range) {
  const bool is_integer = range.is_integer;
  const NumberBound low = is_integer ? range.low : safe_from_rounding(range.low, HUGE_VAL);
  const NumberBound high = is_integer ? range.high : safe_from_rounding(range.high, -HUGE_VAL);
  if (std::isinf(low.value) && std::isinf(high.value)) {
    return std::string("-{0,1}(?:0|[1-9][0-9]{0,18})") +
           (is_integer ? "" : R"((?:\.[0-9]{1,20}){0,1}(?:[eE][+-]{0,1}[0-9]{1,2}){0,1})");
  }
  std::vector<std::string> ways;
  if (const DigitPattern way = magnitudes(low, high, {}, is_integer)) ways.push_back(*way);
  if (const DigitPattern way = magnitudes({-high.value, high.is_exclusive},
                                          {-low.value, low.is_exclusive}, {0, true}, is_integer))
    ways.push_back("-" + *way);
  return either_digits(ways).value_or("");
}

}  // namespace backspool
