#pragma once

#include <array>
#include <cstdint>

#include "framework/nn/parameter_store.h"

namespace backspool {

/// One number for each weight of a store, wherever it is kept: the weights themselves, or a part of
/// an optimizer's state. Checkpoints go through this, a few megabytes at a time.
class WeightArray {
 public:
  virtual ~WeightArray() = default;

  /// Both move `count` elements of a group, from `first` on, to or from host memory.
  virtual void read(int group, int64_t first, float* to, int64_t count) const = 0;
  virtual void write(int group, int64_t first, In from, int64_t count) = 0;
};

/// In tensors that are laid out like the store's groups.
class TensorArray final : public WeightArray {
 public:
  explicit TensorArray(std::array<Tensor, 2> tensors) : groups(std::move(tensors)) {}
  /// A store's most exact weights.
  explicit TensorArray(const ParameterStore& store)
      : groups{store.groups()[0].master, store.groups()[1].master} {}

  void read(int group, int64_t first, float* to, int64_t count) const override;
  void write(int group, int64_t first, In from, int64_t count) override;

  std::array<Tensor, 2> groups;
};

}  // namespace backspool
