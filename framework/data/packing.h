#pragma once

#include <cstdint>
#include <vector>

#include "framework/data/examples.h"

namespace backspool {

/// Whole examples in rows of `length` places. An example of n tokens takes n - 1, since its last is
/// only predicted, and it has at least one that counts.
struct PackedExamples {
  /// Best fit: in an order that `key` shuffles, each goes to the fullest row that has room.
  PackedExamples(const Examples& examples, int64_t length, uint64_t key);

  /// The share of the places that are taken.
  double fullness() const;

  int64_t length;
  std::vector<Examples> rows;
};

}  // namespace backspool
