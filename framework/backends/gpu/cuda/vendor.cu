// Picks among NVIDIA's libraries and our tensor-core kernels.
#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "framework/backends/gpu/activation.cuh"
#include "framework/backends/gpu/attention_decode.cuh"
#include "framework/backends/gpu/cuda/blas.h"
#include "framework/backends/gpu/cuda/kernels.h"

namespace backspool::gpu {
namespace {

/// Each architecture's code has its own, so this describes the code that the driver loaded. The
/// version of its PTX would not: sm_90 has sm_90a's version without its instructions.
__device__ bool has_hopper_code = BACKSPOOL_HOPPER;

bool fits_tensor_cores(const AttentionProblem& p) {
  if (p.keys.array.dtype != DType::bfloat16) return false;
  if (p.keys.size % 8 == 0 && p.keys.size <= kWidestHead) return is_packable(p);
  note_slow_attention(p.keys.size, kWidestHead);
  return false;
}

/// The products of decoding, whose time goes into reading the weights.
bool try_thin(Gpu& gpu, const kernel::Matmul& k, const Activation* activation = nullptr) {
  if (!k.b_transposed) return false;
  if (k.groups) return !k.adapter && try_grouped_gemv(gpu, k, activation);
  if (is_quantized(k.b.dtype)) return !k.adapter && try_blocks(gpu, k, activation);
  return (!k.adapter && try_gemv(gpu, k, activation)) || try_thin_gemm(gpu, k, activation);
}

class Nvidia final : public Vendor {
 public:
  bool run(Gpu& gpu, const kernel::Matmul& k) override {
    if (try_thin(gpu, k)) return true;
    if (k.groups) return try_fused_groups(gpu, k) || try_grouped_gemm(gpu, k);
    if (k.adapter) return try_fused(gpu, k);
    if (is_quantized(k.b.dtype)) return false;
    if (size_of(k.a.dtype) == size_of(k.b.dtype)) {
      blas_.multiply(gpu, {k});
      return true;
    }
    if (k.m <= kMostGemvRows) return false;  // The portable kernel widens as it reads.
    const Scratch<float> wide(gpu, k.n * k.k);
    gpu::run(gpu, kernel::Copy{.from = k.b, .to = {{wide.data()}}, .columns = k.n * k.k});
    kernel::Matmul widened = k;
    widened.b = {wide.data()};
    blas_.multiply(gpu, {widened});
    return true;
  }
  bool run(Gpu& gpu, const kernel::BatchedMatmul& k) override {
    blas_.multiply(gpu, k);
    return true;
  }
  bool run(Gpu& gpu, const kernel::AdapterUpBackward& k) override {
    return try_adapter_backward(gpu, k);
  }
  bool run(Gpu& gpu, const kernel::MlpUp& k) override {
    return (!k.pre && try_thin(gpu, k.product(k.out), &k.activation)) || try_fused(gpu, k);
  }
  bool run(Gpu& gpu, const kernel::MlpDownBackward& k) override { return try_fused(gpu, k); }
  bool run(Gpu& gpu, const kernel::HeadLoss& k) override { return try_fused(gpu, k); }
  bool run(Gpu& gpu, const kernel::DeltaRule& k) override { return try_chunks(gpu, k); }
  bool run(Gpu& gpu, const kernel::DeltaRuleBackward& k) override { return try_chunks(gpu, k); }

  bool attention(Gpu& gpu, const AttentionProblem& p) override {
    if (!fits_tensor_cores(p)) return false;
    flash_attention(gpu, p);
    return true;
  }
  bool decode_attention(Gpu& gpu, const Decode& k) override {
    // A few sequences fill more of the card with a block for each query head.
    const bool pays = k.batch >= 4 || k.keys.size > kWidestDecoded;
    return pays && fits_tensor_cores(k) && try_grouped_decode(gpu, k);
  }
  bool attention_backward(Gpu& gpu, const AttentionProblem& p, AttentionGradients& d) override {
    if (!fits_tensor_cores(p) || !is_aligned(d.queries.array.data, d.out.array.data)) return false;
    AttentionGradients own = d;
    // Rotation pairs a head's halves, which padding would shift, and which one team must hold. The
    // sums come after it.
    const bool can_rotate =
        std::has_single_bit(unsigned(p.keys.size)) && p.keys.size >= 16 && p.keys.size <= 256;
    AttentionGradients& skipping = !can_rotate && d.frequencies != nullptr ? own : d;
    skipping.frequencies = nullptr;
    skipping.bias = {};
    flash_attention_backward(gpu, p, own);
    return true;
  }

  bool sort(Gpu& gpu, const uint64_t* sort_keys, uint64_t* sorted, int count, int bits) override {
    size_t bytes = 0;
    const auto call = [&](void* workspace) {
      check(cub::DeviceRadixSort::SortKeys(workspace, bytes, sort_keys, sorted, count, 32,
                                           32 + bits, gpu.stream),
            "sorting tokens");
    };
    call(nullptr);  // Only asks for the workspace's size.
    call(Scratch<char>(gpu, bytes).data());
    return true;
  }

  std::function<void()> capture(Gpu& gpu, const std::function<void()>& work) override {
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeRelaxed), "starting a capture");
    try {
      work();
    } catch (...) {
      if (cudaStreamEndCapture(gpu.stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      cudaGetLastError();
      throw;
    }
    check(cudaStreamEndCapture(gpu.stream, &graph), "ending a capture");
    cudaGraphExec_t ready = nullptr;
    const cudaError_t status = cudaGraphInstantiate(&ready, graph);
    cudaGraphDestroy(graph);
    check(status, "building a graph");
    return [&gpu, owned = std::shared_ptr<CUgraphExec_st>(ready, cudaGraphExecDestroy)] {
      check(cudaGraphLaunch(owned.get(), gpu.stream), "launching a graph");
    };
  }

 private:
  Blas blas_;
};

}  // namespace

std::unique_ptr<Vendor> make_nvidia_vendor(Gpu& gpu) {
  check(cudaMemcpyFromSymbol(&gpu.is_hopper, has_hopper_code, sizeof(bool)), "loading the kernels");
  return std::make_unique<Nvidia>();
}

}  // namespace backspool::gpu
