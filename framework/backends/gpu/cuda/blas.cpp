#include "framework/backends/gpu/cuda/blas.h"

#include <algorithm>
#include <vector>

#include "framework/core/error.h"

namespace backspool::gpu {
namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;

void check_blas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt: {}", cublasLtGetStatusString(status));
}

cudaDataType_t type_of(DType dtype) {
  switch (dtype) {
    case DType::float32:
      return CUDA_R_32F;
    case DType::bfloat16:
      return CUDA_R_16BF;
    case DType::float8_e4m3:
      return CUDA_R_8F_E4M3;
    case DType::float8_e5m2:
      return CUDA_R_8F_E5M2;
    case DType::float16:
    case DType::int32:
    case DType::q8_0:
    case DType::q4_0:
    case DType::mxfp4:
      reject_type(dtype);
  }
  __builtin_unreachable();
}

/// The largest power of two, up to 256, that divides all the addresses.
uint32_t alignment_of(const kernel::BatchedMatmul& batch) {
  const kernel::Matmul& k = batch.first;
  uintptr_t bits = 256;
  for (const In operand : {k.a, k.b, k.bias, In(k.c), batch.addend}) {
    bits |= reinterpret_cast<uintptr_t>(operand.data);
  }
  if (batch.count > 1) bits |= (k.m * k.k | k.k * k.n | k.m * k.n) * size_of(k.a.dtype);
  return bits & -bits;
}

}  // namespace

/// cuBLASLt is column-major, so it is given c^T = b^T a^T: our right operand is its left.
class Blas::Plan {
 public:
  Plan(const Blas& blas, const kernel::BatchedMatmul& batch) : blas_(blas) {
    const kernel::Matmul& k = batch.first;
    check_blas(cublasLtMatmulDescInit(&product_, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, k.b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, k.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (k.bias) set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set_pointers(k);
    // The tensor cores' own FP8 sums are short of float32's. That is harmless in a forward pass,
    // but not in a gradient, which sums over many more terms.
    if (k.a.dtype == DType::float8_e4m3) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
    const auto describe = [&](cublasLtMatrixLayout_t layout, DType dtype, int64_t rows,
                              int64_t columns, bool transposed) {
      if (transposed) std::swap(rows, columns);
      check_blas(cublasLtMatrixLayoutInit(layout, type_of(dtype), columns, rows, columns));
      if (batch.count == 1) return;
      const auto add = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
        check_blas(cublasLtMatrixLayoutSetAttribute(layout, attribute, &value, sizeof(value)));
      };
      add(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch.count));
      add(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, rows * columns);
    };
    describe(&a_, k.a.dtype, k.m, k.k, k.a_transposed);
    describe(&b_, k.b.dtype, k.k, k.n, k.b_transposed);
    describe(&c_, k.c.dtype, k.m, k.n, false);
    algorithm_ = candidates(batch, 1)[0].algo;
  }

  void run(const Gpu& gpu, const kernel::BatchedMatmul& batch) {
    check_blas(enqueue(gpu, batch, algorithm_));
  }

  /// Candidates take turns, so that all see the same clocks, and the least median time wins.
  void tune(Gpu& gpu, kernel::BatchedMatmul batch) {
    kernel::Matmul& k = batch.first;
    if (std::exchange(is_tuned_, true)) return;
    // A product that adds to its result cannot be repeated in place.
    const Scratch<char> spare(gpu, k.c.accumulate ? k.m * k.n * size_of(k.c.dtype) : 0);
    if (k.c.accumulate) {
      batch.addend = k.c;
      batch.addend_scale = 1;
      k.c.data = spare.data();
    }
    auto choices = candidates(batch, 8);
    std::erase_if(choices, [&](const auto& choice) {
      return enqueue(gpu, batch, choice.algo) != CUBLAS_STATUS_SUCCESS;
    });
    if (choices.size() < 2) return;
    const int repeats = batch.count * k.m * k.n * k.k < int64_t{1} << 35 ? 8 : 2;
    std::vector<std::vector<double>> seconds(choices.size());
    for (int round = 0; round < 3; ++round) {
      std::vector<std::unique_ptr<Event>> marks;
      // A head start for the host, so that the device never waits for a launch.
      for (int i = 0; i < 32; ++i) {
        check(cudaMemsetAsync(blas_.workspace_, 0, kWorkspaceBytes, gpu.stream), "tuning");
      }
      marks.push_back(gpu.device.record());
      for (const auto& choice : choices) {
        for (int i = 0; i < repeats; ++i) check_blas(enqueue(gpu, batch, choice.algo));
        marks.push_back(gpu.device.record());
      }
      for (size_t i = 0; i < choices.size(); ++i) {
        seconds[i].push_back(marks[i + 1]->seconds_since(*marks[i]));
      }
    }
    for (auto& times : seconds) std::ranges::sort(times);
    const auto best = std::ranges::min_element(seconds, {}, [](const auto& t) { return t[1]; });
    algorithm_ = choices[best - seconds.begin()].algo;
  }

 private:
  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    check_blas(cublasLtMatmulDescSetAttribute(&product_, attribute, &value, sizeof(T)));
  }

  void set_pointers(const kernel::Matmul& k) {
    if (k.bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, k.bias.data);
    if (k.a_step == nullptr) return;
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, k.b_step);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, k.a_step);
  }

  std::vector<cublasLtMatmulHeuristicResult_t> candidates(const kernel::BatchedMatmul& batch,
                                                          int most) {
    const kernel::Matmul& k = batch.first;
    cublasLtMatmulPreferenceOpaque_t wishes;
    check_blas(cublasLtMatmulPreferenceInit(&wishes));
    const auto wish = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check_blas(cublasLtMatmulPreferenceSetAttribute(&wishes, attribute, &value, sizeof(value)));
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
    if (k.c.dtype != DType::float32) {  // Partial sums must never be rounded to 16 bits.
      wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    }
    for (const auto operand :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      wish(operand, alignment_of(batch));
    }
    std::vector<cublasLtMatmulHeuristicResult_t> found(most);
    int count = 0;
    check_blas(cublasLtMatmulAlgoGetHeuristic(blas_.handle_, &product_, &b_, &a_, &c_, &c_, &wishes,
                                              most, found.data(), &count));
    require(count > 0, "cuBLASLt has no kernel for a {} x {} x {} product", k.m, k.n, k.k);
    found.resize(count);
    return found;
  }

  cublasStatus_t enqueue(const Gpu& gpu, const kernel::BatchedMatmul& batch,
                         const cublasLtMatmulAlgo_t& algorithm) {
    const kernel::Matmul& k = batch.first;
    set_pointers(k);
    const float kept = batch.addend ? batch.addend_scale : k.c.accumulate ? 1 : 0;
    return cublasLtMatmul(blas_.handle_, &product_, &batch.scale, k.b.data, &b_, k.a.data, &a_,
                          &kept, batch.addend ? batch.addend.data : k.c.data, &c_, k.c.data, &c_,
                          &algorithm, blas_.workspace_, kWorkspaceBytes, gpu.stream);
  }

  const Blas& blas_;
  cublasLtMatmulDescOpaque_t product_{};
  cublasLtMatrixLayoutOpaque_t a_{}, b_{}, c_{};
  cublasLtMatmulAlgo_t algorithm_{};
  bool is_tuned_ = false;
};

Blas::Blas() {
  check_blas(cublasLtCreate(&handle_));
  check(cudaMalloc(&workspace_, kWorkspaceBytes), "allocating cuBLASLt's workspace");
}

Blas::~Blas() {
  cudaFree(workspace_);
  cublasLtDestroy(handle_);
}

void Blas::multiply(Gpu& gpu, const kernel::BatchedMatmul& batch) {
  const kernel::Matmul& k = batch.first;
  const int64_t transposed = k.a_transposed ? 1 : k.b_transposed ? 2 : 0;
  std::unique_ptr<Plan>& plan =
      plans_[{k.m, k.n, k.k, transposed, static_cast<int64_t>(k.a.dtype), size_of(k.c.dtype),
              k.bias ? 1 : 0, alignment_of(batch), batch.count}];
  if (!plan) plan = std::make_unique<Plan>(*this, batch);
  if (gpu.device.is_warming_up() && k.a.dtype != DType::float32) plan->tune(gpu, batch);
  plan->run(gpu, batch);
}

}  // namespace backspool::gpu
