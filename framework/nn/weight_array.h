#pragma once

#include <array>

#include "framework/nn/parameter_store.h"

namespace backspool {

/// A range of each of a store's groups.
using GroupRanges = std::array<Range, 2>;

inline GroupRanges all_of(const ParameterStore& store) {
  return {Range{0, store.groups()[0].count}, Range{0, store.groups()[1].count}};
}

/// One number for each weight in `held`, wherever it is kept: the weights themselves, or a part of
/// an optimizer's state. Checkpoints go through this, a few megabytes at a time.
class WeightArray {
 public:
  explicit WeightArray(const GroupRanges& ranges) : held(ranges) {}
  virtual ~WeightArray() = default;

  /// Whether it has numbers for that parameter, on any rank.
  virtual bool covers(const Parameter& /*p*/) const { return true; }
  /// Both move `count` elements of a group, from `first` on. `to` is in host memory, and `from`
  /// there or on the store's device.
  virtual void read(int group, int64_t first, float* to, int64_t count) const = 0;
  virtual void write(int group, int64_t first, In from, int64_t count) = 0;

  GroupRanges held;
};

/// In a tensor for each group.
class TensorArray final : public WeightArray {
 public:
  /// The weights that a store computes with.
  explicit TensorArray(const ParameterStore& store);
  /// New float32 zeros.
  TensorArray(Device& device, const GroupRanges& ranges);

  void read(int group, int64_t first, float* to, int64_t count) const override;
  void write(int group, int64_t first, In from, int64_t count) override;

  std::array<Tensor, 2> groups;
};

/// Fills `to` from host memory or its own device's, converting the type.
void upload_converted(In from, const Tensor& to);

/// Writes a store's starting weights, at full precision.
void initialize_weights(const ParameterStore& store, uint64_t seed, WeightArray& to);

}  // namespace backspool
