// GGUF's container, version 3: typed keys, a table of tensors, and then their data, each aligned to
// 32 bytes. Everything is little-endian.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "framework/core/dtype.h"
#include "framework/core/shape.h"

namespace backspool::gguf {

using Value = std::variant<bool, uint32_t, int32_t, float, std::string, std::vector<bool>,
                           std::vector<int32_t>, std::vector<float>, std::vector<std::string>>;
using Keys = std::map<std::string, Value>;

struct TensorEntry {
  std::string name;
  Shape shape;  ///< With the rows first. The file has it the other way round.
  DType dtype = DType::float32;
};

/// Where everything lies in a file.
struct Layout {
  Layout(const Keys& keys, const std::vector<TensorEntry>& tensors);

  std::string header;           ///< All before the first tensor's data.
  std::vector<int64_t> starts;  ///< Of each tensor's data.
  int64_t bytes = 0;
};

/// The value of `general.file_type` for a file that is mostly of this type.
uint32_t file_type(DType dtype);

}  // namespace backspool::gguf
