#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "framework/core/tensor.h"

namespace backspool {

/// A parameter starts as `value`, or if `deviation` is not 0, as normal noise around 0.
struct Init {
  float deviation = 0;
  float value = 0;
};

struct Parameter {
  std::string name;
  Shape shape;
  Init init;
  /// `shape` with rows of zeros added where products want a rounder size. They are never saved.
  Shape padded_shape;
  int group = 0;       ///< Which of the store's groups holds it,
  int64_t offset = 0;  ///< and from which element on.
  Tensor value;        ///< What ops read, in `padded_shape`. Absent until the store is allocated.

  /// This parameter's part, in `shape`, of a buffer that is laid out like its group.
  Tensor part_of(const Tensor& flat) const { return flat.view(offset, shape); }
};

/// Parameters that lie side by side, in the order in which backward finishes them. The gaps
/// between them hold zeros, and so do their gradients.
struct ParameterGroup {
  int64_t count = 0;  ///< Elements, gaps included.
  Tensor values;
  Tensor master;  ///< Float32 weights; `values` itself if that is float32 or is not trained.
  Tensor grads;   ///< Float32; absent unless trained.
};

struct Precision {
  DType activations = DType::float32;  ///< Also of vectors: gains and biases.
  DType matrices = DType::float32;

  /// What `--dtype` means on a device. A CPU always computes in float32, so there bfloat16 only
  /// rounds the matrices. `stored` is the type of a checkpoint's weights: for inference in float32,
  /// 16-bit ones stay as they are.
  static Precision choose(const DeviceInfo& device, DType arithmetic,
                          DType stored = DType::float32);
};

/// Owns a network's weights and gradients in flat buffers. Modules first declare their parameters,
/// which takes no memory; then `allocate` places them all.
class ParameterStore {
 public:
  /// Matrices, which decay, and vectors, which do not.
  static constexpr int kMatrices = 0, kVectors = 1;
  enum class Use : uint8_t { inference, training };

  ParameterStore() = default;
  ParameterStore(const ParameterStore&) = delete;
  ParameterStore& operator=(const ParameterStore&) = delete;

  /// The reference lasts as long as the store. Rows are padded to a multiple of `row_multiple`.
  const Parameter& declare(std::string name, const Shape& shape, Init init,
                           int64_t row_multiple = 1);
  /// Float32 numbers that are neither trained nor saved. The tensor is filled by `allocate`.
  const Tensor& declare_constant(std::vector<float> values);

  /// Weights are unset until `initialize`, or until they are written into `master`.
  void allocate(Device& device, Precision precision, Use use);
  /// Each element depends only on the seed, its parameter's name and its index.
  void initialize(uint64_t seed);
  /// Rounds `master` into `values`. Call it after writing weights by hand.
  void publish_master();

  /// Call before each forward pass on a tape. Its gradients then replace the ones held, or add.
  void begin_gradients(bool accumulate);
  /// Call after backward: zeroes the gradients that it should have replaced but never reached.
  void end_gradients();

  Device& device() const;
  Precision precision() const { return precision_; }
  /// In the order of declaration.
  const std::deque<Parameter>& parameters() const { return parameters_; }
  const Parameter& find(std::string_view name) const;
  const std::array<ParameterGroup, 2>& groups() const { return groups_; }
  /// A parameter's most exact weights, without padding.
  Tensor master(const Parameter& p) const { return p.part_of(groups_[p.group].master); }
  Tensor gradient(const Parameter& p) const { return p.part_of(groups_[p.group].grads); }
  /// The number of weights, without padding.
  int64_t count() const;

 private:
  struct Constant {
    std::vector<float> values;
    Tensor tensor;
  };

  std::deque<Parameter> parameters_;
  std::map<std::string_view, const Parameter*> by_name_;
  std::deque<Constant> constants_;
  std::array<ParameterGroup, 2> groups_;
  Precision precision_;
  Device* device_ = nullptr;
};

}  // namespace backspool
