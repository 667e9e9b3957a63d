#pragma once

#include <functional>
#include <memory>

#include "framework/data/packing.h"
#include "framework/engine/batch_source.h"

namespace backspool {

/// The example at each place of an endless order. A place may be empty.
using ExampleOrder = std::function<std::shared_ptr<const Example>(int64_t)>;

/// Each epoch has every example once, in a new order, and then as many empty places as make it a
/// multiple of `per_update`.
ExampleOrder in_epochs(Examples examples, uint64_t key, int64_t per_update = 1);

/// Updates of `per_update` examples each, whatever the length of a row. An update has a row for
/// each example. The examples are packed into the first few, evenly, and the rest are empty.
class PackedUpdates final : public BatchSource {
 public:
  PackedUpdates(ExampleOrder order, int64_t per_update, int64_t length)
      : order_(std::move(order)), per_update_(per_update), length_(length) {}

  void read(int64_t row, const Row& to) const override;
  int64_t counted(int64_t row) const override;
  bool is_packed() const override { return true; }
  int64_t places_used(int64_t row) const override;

 private:
  const Examples& examples_in(int64_t row) const;
  /// Shares the examples among the first `rows`. Returns the places that the fullest one takes.
  int64_t spread(const Examples& longest_first, int64_t rows) const;

  ExampleOrder order_;
  int64_t per_update_, length_;
  // The update that was asked about last.
  mutable int64_t update_ = -1, places_ = 0;
  mutable std::vector<Examples> rows_;
};

}  // namespace backspool
