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

  /// Both operands have one type.
  void multiply(Gpu& gpu, const kernel::Matmul& k);

 private:
  class Plan;

  cublasLtHandle_t handle_ = nullptr;
  void* workspace_ = nullptr;
  std::map<std::array<int64_t, 8>, std::unique_ptr<Plan>> plans_;
};

}  // namespace backspool::gpu
