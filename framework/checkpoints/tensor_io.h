// Reads and writes rectangles of a stored tensor. In memory they are always as the parameter has
// them, whatever the file's layout. Rows count from the tensor's first.
#pragma once

#include <vector>

#include "framework/checkpoints/tensor_finder.h"

namespace backspool {

class TensorReader {
 public:
  /// Refuses a tensor that the files have in none of its forms.
  TensorReader(const TensorFinder& finder, const StoredTensor& tensor);

  /// The result lies in `room`, and may have the file's type.
  In read(Range rows, Range columns, std::vector<float>& room) const;
  /// Whole rows.
  std::vector<float> floats(Range rows) const;
  /// The entries that it reads.
  std::vector<const SafetensorsReader::Entry*> entries() const;

 private:
  struct Part {
    StoredTensor tensor;
    const SafetensorsReader::Entry* entry;
  };

  std::vector<Part> parts_;
};

/// The whole tensor's `values`, in its file's order.
std::vector<float> in_file_order(const StoredTensor& tensor, const std::vector<float>& values);

/// Under that name, which the writer has been told is of `dtype`.
void write_rectangle(const SafetensorsWriter& writer, const std::string& name,
                     const StoredTensor& tensor, Range rows, Range columns,
                     const std::vector<float>& values, DType dtype);

}  // namespace backspool
