#pragma once

#include <cublasLt.h>

#include <array>
#include <map>
#include <memory>

#include "framework/backends/gpu/gpu.h"

namespace backspool::gpu {

/// Matrix products through cuBLASLt. Where a product will repeat, its candidates are timed.
class Blas {
 public:
  Blas();
  ~Blas();

  /// Both operands have one size. A batch of one may be any Matmul.
  void multiply(Gpu& gpu, const kernel::BatchedMatmul& batch);

 private:
  class Plan;

  cublasLtHandle_t handle_ = nullptr;
  void* workspace_ = nullptr;
  std::map<std::array<int64_t, 9>, std::unique_ptr<Plan>> plans_;
};

}  // namespace backspool::gpu
