// How a checkpoint's file holds a part of a parameter.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "framework/nn/parameter.h"

namespace backspool {

/// Where a file has each weight: that of row r and column c is element start(r) + c * step.
struct FileLayout {
  std::function<int64_t(int64_t row)> start;  ///< Absent: the rows lie one after another.
  int64_t step = 1;

  /// Of matrices that are each stored as [inputs, outputs].
  static FileLayout transposed(int64_t outputs, int64_t inputs) {
    return {[=](int64_t row) { return row / outputs * outputs * inputs + row % outputs; }, outputs};
  }
  /// Of whole rows that are in another order.
  static FileLayout of_rows(std::function<int64_t(int64_t)> place, int64_t width) {
    return {[place = std::move(place), width](int64_t row) { return place(row) * width; }};
  }
};

/// One tensor of a Hugging Face checkpoint, as a run of rows of a parameter.
struct StoredTensor {
  std::string name;
  Shape shape;                           ///< In the file.
  const Parameter* parameter = nullptr;  ///< Null for zeros that only the format needs.
  int64_t first_row = 0;
  FileLayout layout;
  std::vector<std::string> aliases;    ///< Other names that a file may have for it.
  std::vector<std::string> leftovers;  ///< Tensors that a file may have beside it, to no purpose.
  /// The tensors that a file may have in its place, in the order of their rows. Optional.
  std::function<std::vector<StoredTensor>()> other_form;
  bool is_linear = false;  ///< It is the weight of a linear layer, which peft can adapt.

  bool is_matrix() const { return parameter != nullptr && parameter->shape.rank() > 1; }
  // These are the parameter's rows and columns.
  int64_t width() const { return parameter != nullptr ? parameter->width() : 1; }
  int64_t height() const { return shape.count() / width(); }
  Range rows() const { return {first_row, first_row + height()}; }
  int64_t groups() const { return parameter != nullptr ? parameter->groups : 1; }
};

}  // namespace backspool
