// Where gradients gather.
#pragma once

#include <functional>
#include <memory>

#include "framework/core/tensor.h"

namespace backspool {

/// The gradient of one tensor. It does not keep that tensor's memory alive.
struct GradSlot {
  Tensor buffer;  ///< A parameter's is there from the start; others come with the first write.
  bool written = false;  ///< The first writer overwrites, and later ones add.
  bool is_leaf = false;  ///< Kept after backward, and float32 unless it came with a buffer.
  bool is_root = false;  ///< Backward started here, with a gradient of 1.
  std::function<Tensor()> remake;  ///< If set, it gives the tensor again. See `Saved`.
};

/// What a backward closure captures in place of a tensor whose gradient it reads or writes.
class Grad {
 public:
  Grad() = default;
  explicit Grad(const Tensor& tensor);

  /// Whether the tensor needs a gradient. The rest do nothing if it does not.
  explicit operator bool() const { return slot_ != nullptr; }
  bool is_root() const { return slot_ && slot_->is_root; }

  /// For a kernel to write the gradient through.
  Target target() const;
  /// The gradient so far, or zeros, for a kernel that adds to only a part of it.
  Tensor for_sparse_add() const;
  /// Adds `gradient`, adopting its memory where it is the first.
  void add(const Tensor& gradient) const;
  /// Moves the finished gradient out. It is absent if none arrived, and may share its memory.
  Tensor take() const;

 private:
  friend class Float32Gradient;

  std::shared_ptr<GradSlot> slot_;
  Device* device_ = nullptr;
  Shape shape_;
  DType dtype_ = DType::float32;
};

/// For kernels that write only float32. That is the type of a vector's gradient, so there this
/// costs nothing; any other gradient goes through a temporary.
class Float32Gradient {
 public:
  explicit Float32Gradient(const Grad& grad);

  Target target() const { return temporary_ ? Target{temporary_} : grad_.target(); }
  /// Call once the kernel is launched.
  void finish() const;

 private:
  Grad grad_;
  Tensor temporary_;
};

/// `tensor` as a leaf whose gradient gathers in `buffer`, or in new float32 memory.
Tensor with_grad(Tensor tensor, Tensor buffer = {});

/// A leaf's gradient; absent if no backward has reached it.
Tensor grad_of(const Tensor& leaf);

}  // namespace backspool
