#include "runs/feedback/numbers.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <utility>

#include "framework/io/text.h"

namespace backspool {
namespace {

/// Its digits times a power of ten. They are kept as text, so that none is rounded.
struct WrittenNumber {
  std::string digits;
  int64_t exponent = 0;

  /// Whether it is whole, and ten times it fits an integer.
  bool is_small() const { return exponent == 0 && digits.size() <= 17; }

  std::string spelled() const {
    const size_t first = digits.find_first_not_of('0'), end = digits.find_last_not_of('0') + 1;
    if (first == std::string::npos) return "0";
    return fmt::format("{}e{}", digits.substr(first, end - first),
                       exponent + static_cast<int64_t>(digits.size() - end));
  }
};

/// With one spelling for each sign, separator and operator, and without currencies.
std::string in_plain_notation(std::string_view given) {
  const std::initializer_list<std::pair<const char*, const char*>> spellings = {
      {"{,}", ","},     {"\\,", "\u2009"}, {"\u202F", "\u2009"},  {"\u00A0", "\u2009"}, {"\\!", ""},
      {"−", "-"},       {"–", "-"},        {"\\$", "$"},          {"€", "$"},           {"£", "$"},
      {"¥", "$"},       {"₹", "$"},        {"-$", "-"},           {"×", "*"},           {"·", "*"},
      {"\\times", "*"}, {"\\cdot", "*"},   {"\\dfrac", "\\frac"}, {"\\tfrac", "\\frac"}};
  std::string text(given);
  for (const auto& [from, to] : spellings) text = replaced(text, from, to);
  return text;
}

/// Each part that it tries to read is either taken whole, or left.
class NumberReader {
 public:
  explicit NumberReader(std::string_view text) : text_(text) {}

  std::optional<std::string> last() {
    std::optional<std::string> found;
    while (at_ < text_.size()) {
      if (power()) continue;  // That of a unit, as in cm^2.
      if (std::optional<std::string> next = number()) {
        found = std::move(next);
      } else {
        ++at_;
      }
    }
    return found;
  }

 private:
  size_t digits_at(size_t at) const {
    size_t end = at;
    while (end < text_.size() && text_[end] >= '0' && text_[end] <= '9') ++end;
    return end - at;
  }

  bool follows_word() const {
    return at_ > 0 && (std::isalnum(static_cast<unsigned char>(text_[at_ - 1])) != 0 ||
                       std::string_view(").%").find(text_[at_ - 1]) != std::string_view::npos);
  }

  bool take(std::string_view word) {
    if (!text_.substr(at_).starts_with(word)) return false;
    at_ += word.size();
    return true;
  }

  std::string take_digits(size_t most = SIZE_MAX) {
    const std::string_view digits = text_.substr(at_, std::min(digits_at(at_), most));
    at_ += digits.size();
    return std::string(digits);
  }

  std::nullopt_t back_to(size_t start) {
    at_ = start;
    return std::nullopt;
  }

  /// 1,000.5 or .5
  std::optional<WrittenNumber> decimal() {
    if (digits_at(at_) == 0 && follows_word()) return std::nullopt;
    WrittenNumber read{take_digits()};
    const bool may_group = !read.digits.empty() && read.digits.size() <= 3 && read.digits[0] != '0';
    for (size_t end = at_; may_group; end = at_) {
      if (!(take(",") || take("\u2009")) || digits_at(at_) != 3) {
        at_ = end;
        break;
      }
      read.digits += take_digits();
    }
    if (digits_at(at_ + 1) > 0 && take(".")) {
      const std::string places = take_digits();
      read.digits += places;
      read.exponent = -std::ssize(places);
    }
    return read.digits.empty() ? std::nullopt : std::optional(read);
  }

  std::optional<int64_t> small_integer() {
    const size_t start = at_;
    const bool is_negative = take("-");
    if (!is_negative) take("+");
    const std::string digits = take_digits();
    if (digits.empty() || digits.size() > 17) return back_to(start);
    return std::stoll(digits) * (is_negative ? -1 : 1);
  }

  /// ^2 or ^{-2}
  std::optional<int64_t> power() {
    const size_t start = at_;
    if (!take("^")) return std::nullopt;
    const bool has_braces = take("{");
    const std::optional<int64_t> read = small_integer();
    return read && (!has_braces || take("}")) ? read : back_to(start);
  }

  /// e-5 or * 10^5, after a number.
  std::optional<int64_t> scale() {
    const size_t start = at_;
    std::optional<int64_t> read;
    if (take("e") || take("E")) {
      read = small_integer();
    } else {
      take(" ");
      const bool multiplies = take("*") || take("x");
      take(" ");
      if (multiplies && take("10")) read = power();
    }
    return read ? read : back_to(start);
  }

  /// {12} or 1, after \frac.
  std::optional<int64_t> argument() {
    if (!take("{"))
      return digits_at(at_) > 0 ? std::optional<int64_t>(std::stoll(take_digits(1))) : std::nullopt;
    const bool is_negative = take("-");
    const std::optional<int64_t> read = whole_number();
    if (!read || !take("}")) return std::nullopt;
    return is_negative ? -*read : *read;
  }

  std::optional<int64_t> whole_number() {
    const std::optional<WrittenNumber> read = decimal();
    if (!read || !read->is_small()) return std::nullopt;
    return std::stoll(read->digits);
  }

  /// 1/2 or \frac{1}{2}, but no part of a date such as 1/2/2030.
  std::optional<std::pair<int64_t, int64_t>> fraction() {
    const size_t start = at_;
    std::optional<int64_t> above, below;
    if (take("\\frac")) {
      above = argument();
      below = argument();
    } else if (start < 2 || text_[start - 1] != '/' || digits_at(start - 2) == 0) {
      above = whole_number();
      if (take("/")) below = whole_number();
      if (digits_at(at_ + 1) > 0 && take("/")) below.reset();
    }
    if (!above || !below || *below <= 0) return back_to(start);
    return std::pair(*above, *below);
  }

  /// To enough places that fractions which differ do so there.
  static WrittenNumber quotient(int64_t whole, int64_t above, int64_t below) {
    WrittenNumber result{std::to_string(whole + above / below), -60};
    for (int64_t place = result.exponent; place < 0; ++place) {
      above = above % below * 10;
      result.digits += static_cast<char>('0' + above / below);
    }
    return result;
  }

  /// What follows a number's first digits: the fraction of 2 1/2, or a power.
  std::string completed(WrittenNumber read) {
    const size_t end = at_;
    take(" ");
    if (const auto part = fraction();
        part && read.is_small() && part->first > 0 && part->first < part->second)
      return quotient(std::stoll(read.digits), part->first, part->second).spelled();
    at_ = end;
    if (const std::optional<int64_t> raised = power()) {
      return read.spelled() == "1e1" ? WrittenNumber{"1", *raised}.spelled()
                                     : fmt::format("{}^{}", read.spelled(), *raised);
    }
    read.exponent += scale().value_or(0);
    return read.spelled();
  }

  std::optional<std::string> number() {
    const size_t start = at_;
    bool is_negative = !follows_word() && take("-");
    std::string size;
    if (const auto parts = fraction()) {
      is_negative = is_negative != (parts->first < 0);
      size = quotient(0, std::abs(parts->first), parts->second).spelled();
    } else if (const std::optional<WrittenNumber> read = decimal()) {
      size = completed(*read);
    } else {
      return back_to(start);
    }
    return is_negative && size != "0" ? "-" + size : size;
  }

  std::string_view text_;
  size_t at_ = 0;
};

}  // namespace

std::optional<std::string> last_number(std::string_view text) {
  const std::string plain = in_plain_notation(text);
  return NumberReader(plain).last();
}

}  // namespace backspool
