#pragma once

#include <map>
#include <vector>

#include "framework/nn/weight_array.h"

namespace backspool {

/// The weights of a store whose matrices are in blocks. What is written is quantised on the host,
/// so a device only ever holds the result.
class QuantizedArray final : public WeightArray {
 public:
  explicit QuantizedArray(const ParameterStore& store);

  /// Both move whole rows of one parameter.
  void read(int group, int64_t first, float* to, int64_t count) const override;
  void write(int group, int64_t first, In from, int64_t count) override;

 private:
  Tensor part_at(int group, int64_t first, int64_t count) const;

  std::array<std::map<int64_t, Tensor>, 2> by_offset_;
  std::vector<char> floats_, blocks_;
};

}  // namespace backspool
