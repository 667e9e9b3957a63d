#include "framework/core/shape.h"

#include <fmt/ranges.h>

#include "framework/core/error.h"

namespace backspool {

Shape::Shape(std::initializer_list<int64_t> sizes) {
  require(sizes.size() <= sizes_.size(), "Shape: {} axes are more than 4", sizes.size());
  int64_t bytes = 4;
  for (const int64_t size : sizes) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) {
      fail("Shape: [{}] has a negative size or too many elements",
           fmt::join(sizes.begin(), sizes.end(), ", "));
    }
    sizes_[rank_++] = size;
  }
}

int64_t Shape::count() const {
  int64_t product = 1;
  for (int axis = 0; axis < rank_; ++axis) product *= sizes_[axis];
  return product;
}

Shape Shape::with(int axis, int64_t size) const {
  Shape changed = *this;
  changed.sizes_[index_of(axis)] = size;
  return changed;
}

std::string Shape::to_string() const {
  return fmt::format("[{}]", fmt::join(sizes_.begin(), sizes_.begin() + rank_, ", "));
}

int Shape::index_of(int axis) const {
  if (axis < -rank_ || axis >= rank_) fail("Shape: {} has no axis {}", to_string(), axis);
  return axis < 0 ? axis + rank_ : axis;
}

}  // namespace backspool
