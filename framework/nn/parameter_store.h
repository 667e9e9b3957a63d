#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "framework/nn/parameter.h"

namespace backspool {

/// Parameters that lie side by side, in the order in which backward finishes them. The gaps
/// between them hold zeros, and so do their gradients.
struct ParameterGroup {
  int64_t count = 0;  ///< Elements, gaps included.
  Tensor values;      ///< Absent for quantised matrices, which are of several types.
  Tensor grads;       ///< Absent unless trained. An optimizer's state has their type.
  /// The elements that are not copies. Over a model's ranks, these have each weight once.
  std::vector<Range> owned;
};

struct Precision {
  DType activations = DType::float32;  ///< Also of vectors: gains and biases.
  DType matrices = DType::float32;
  bool rounds_products = false;  ///< See `In`.
  /// Where `matrices` is a type of blocks: the checkpoint's type, for those that stay floats.
  DType stored = DType::float32;
  /// Of the matrices' gradients and their optimizer's state. With bfloat16, `matrices` is that too,
  /// and there is no master copy. The vectors' are float32, being few and sensitive.
  DType state = DType::float32;

  /// What `--dtype` and `--weights` mean on a device. A CPU's activations are always float32, so
  /// there bfloat16 is for the matrices and their products. `stored` is the type of a checkpoint's
  /// weights: for inference in float32, 16-bit ones stay as they are.
  static Precision choose(const DeviceInfo& device, DType arithmetic, DType stored = DType::float32,
                          std::optional<DType> weights = {});
};

/// Owns a network's weights and gradients in flat buffers. Modules first declare their parameters,
/// which takes no memory; then `allocate` places them all.
class ParameterStore {
 public:
  /// Matrices, which decay, and vectors, which do not.
  static constexpr int kMatrices = 0, kVectors = 1;
  enum class Use : uint8_t { inference, training };

  explicit ParameterStore(Mesh mesh = {}) : mesh_(std::move(mesh)) {}
  ParameterStore(const ParameterStore&) = delete;
  ParameterStore& operator=(const ParameterStore&) = delete;

  /// The reference lasts as long as the store. Rows are padded to a multiple of `row_multiple`.
  const Parameter& declare(std::string name, const Shape& shape, Init init, const Cut& cut = {},
                           int64_t row_multiple = 1, const Purpose& purpose = {});
  /// Float32 numbers that are neither trained nor saved. The tensor is filled by `allocate`.
  const Tensor& declare_constant(std::vector<float> values);

  /// Weights are zeros until `initialize`, or until they are loaded.
  void allocate(Device& device, Precision precision = {}, Use use = Use::training);
  void initialize(uint64_t seed);
  int64_t initializations() const { return initializations_; }
  /// From now on, training multiplies by the matrices of `Role::matrix` in FP8, but for routers and
  /// experts. Refuses a device or a shape that cannot.
  void train_in_float8();
  /// Promises that the weights will not change again, so that kernels may fetch them early.
  void settle();
  /// The same, and that they will only be used by forward passes, so that the device may rearrange
  /// them.
  void interleave();
  /// Readies a base for gradients to pass through it. Products with its blocks then leave their
  /// activations unrounded, as rounding has no gradient.
  void freeze();

  /// Call before each forward pass on a tape. Its gradients then replace the ones held, or add.
  void begin_gradients(bool accumulate = false);
  /// Call after backward: zeroes the gradients that it should have replaced but never reached.
  void end_gradients();

  /// A model calls this as its forward pass comes to each run of `parameters()`, in order. That is
  /// what lets transfers overlap the passes, through the two hooks.
  void reach(Range parameters) const;
  /// The vectors, and the matrices from this element on, are about to be read.
  std::function<void(int64_t first)> before_use;
  /// Backward has finished the matrices' gradients up to this element.
  std::function<void(int64_t end)> after_gradients;

  Device& device() const;
  const Mesh& mesh() const { return mesh_; }
  Precision precision() const { return precision_; }
  bool holds_blocks() const { return holds_blocks_; }
  /// In the order of declaration. Every rank has them all, though it may hold nothing of some.
  const std::deque<Parameter>& parameters() const { return parameters_; }
  const Parameter& find(std::string_view name) const;
  const std::array<ParameterGroup, 2>& groups() const { return groups_; }
  Tensor gradient(const Parameter& p) const { return p.part_of(groups_[p.group].grads); }
  /// The part of a group that falls to one of the data-parallel ranks, by default this one.
  Range share_of(int group, std::optional<int> data_rank = {}) const;
  /// The number of weights in the whole model.
  int64_t count() const;

 private:
  struct Constant {
    std::vector<float> values;
    Tensor tensor;
  };

  void allocate_quantized();
  /// The matrices declared from this parameter on are the elements before the result.
  int64_t matrices_from(int64_t parameter) const;

  Mesh mesh_;
  std::deque<Parameter> parameters_;
  std::map<std::string_view, Parameter*> by_name_;
  std::deque<Constant> constants_;
  std::array<ParameterGroup, 2> groups_;
  Precision precision_;
  bool holds_blocks_ = false;
  Device* device_ = nullptr;
  std::shared_ptr<void> no_graphs_;  ///< Through MPI, ranks meet on the host within a pass.
  int64_t initializations_ = 0;
};

}  // namespace backspool
