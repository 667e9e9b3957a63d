// The op table: every kernel alone, on every device, in every type, against its plain reference.
#pragma once

#include <fmt/format.h>

#include <array>
#include <functional>

#include "tests/kernels/arrays.h"
#include "tests/support/devices.h"

namespace backspool {

constexpr DType kFloat = DType::float32;
/// A stochastic rounding may go to the farther neighbour, so it counts as two.
constexpr double kStochastic = 2;

using Sizes = std::vector<std::array<int64_t, 2>>;
using Triples = std::vector<std::array<int64_t, 3>>;

class Kernels : public DeviceTest {
 protected:
  /// Runs a row in each of the device's types, and a small one also on unaligned arrays.
  static void row(const std::string& name, const std::function<void(Arrays&)>& body,
                  bool is_small = true) {
    for (const DType type : {DType::float32, DType::bfloat16}) {
      for (int64_t offset = 0;
           offset < (is_small ? 2 : 1) && (type == kFloat || device().info().is_gpu); ++offset) {
        SCOPED_TRACE(fmt::format("{} in {} at offset {}", name, name_of(type), offset));
        Arrays arrays(device(), type, offset);
        body(arrays);
      }
    }
  }
};

}  // namespace backspool
