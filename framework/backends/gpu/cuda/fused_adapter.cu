// Hopper's product with an adapter. The adapter's term is a little more depth (see fused_gemm.cuh),
// so the result is written once. As a product of its own, the term would write it, and the main
// product would read it and write it again.
#include "framework/backends/gpu/cuda/fused_store.cuh"
#include "framework/backends/gpu/cuda/kernels.h"

namespace backspool::gpu {
namespace fused {

/// Times are in the unit of one cluster's tile of depth 1. cuBLASLt is a little faster, and has
/// tiles that leave no wave half empty, which a deep product gains more from than it pays for the
/// term.
bool beats_two_products(const Gpu& gpu, const kernel::Matmul& k) {
  constexpr double kSlowness = 1.05, kOwnTerm = 250, kLaunch = 300;
  const int64_t tiles = ceil_div(k.m, 2 * kRows) * ceil_div(k.n, kColumns);
  const int64_t clusters = gpu.multiprocessors / 2;
  const double fused = kSlowness * ceil_div(tiles, clusters) * (k.k + kDepthOf<Store<false>>);
  return fused < std::max(1.0, double(tiles) / clusters) * (k.k + kOwnTerm) + kLaunch;
}

}  // namespace fused

using namespace fused;

bool try_fused(Gpu& gpu, const kernel::Matmul& k) {
  if (!is_worth_fusing(gpu, k.a, k.b, k.m, k.n, k.k) || !can_fuse(k.adapter) || k.a_transposed ||
      k.b_transposed == k.adapter.is_backward || k.c.dtype != DType::bfloat16 || k.c.accumulate ||
      !is_aligned(k.c.data, k.bias.data) || !beats_two_products(gpu, k)) {
    return false;
  }
  const auto go = [&]<bool kIsBackward>(Store<kIsBackward> epilogue) {
    epilogue = {k.bias.as<bf16>(), k.c.as<bf16>(), int(k.m), int(k.n)};
    launch_gemm(gpu, epilogue, k.a, k.b, k.m, k.n, k.k, k.adapter);
  };
  k.b_transposed ? go(Store<false>{}) : go(Store<true>{});
  return true;
}

}  // namespace backspool::gpu
