#pragma once

#include <fmt/format.h>

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string>

namespace backspool {

/// Up to four sizes, outermost first. No sizes at all is a scalar.
class Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes);

  int rank() const { return rank_; }
  /// A negative axis counts from the end.
  int64_t operator[](int axis) const { return sizes_[index_of(axis)]; }
  int64_t count() const;
  /// This shape with one size replaced.
  Shape with(int axis, int64_t size) const;
  std::string to_string() const;

  bool operator==(const Shape&) const = default;

 private:
  int index_of(int axis) const;

  std::array<int64_t, 4> sizes_{};
  int rank_ = 0;
};

}  // namespace backspool

template <>
struct fmt::formatter<backspool::Shape> {
  static constexpr auto parse(format_parse_context& context) { return context.begin(); }
  static auto format(const backspool::Shape& shape, format_context& context) {
    return fmt::format_to(context.out(), "{}", shape.to_string());
  }
};
