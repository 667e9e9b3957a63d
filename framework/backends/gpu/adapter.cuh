// What products need of an adapter, on any GPU.
#pragma once

#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {

/// An adapter's parts as one dense matrix, for the kernels enqueued while this lives.
class Assembled {
 public:
  Assembled(Gpu& gpu, const kernel::Diagonal& up, int64_t outputs, DType dtype);
  In array() const { return array_; }

 private:
  bool copies_;
  Scratch<char> memory_;
  In array_;
};

/// Runs a product's adapter alone, and returns the product that adds the rest.
kernel::Matmul after_term(Gpu& gpu, const kernel::Matmul& k);

}  // namespace backspool::gpu
