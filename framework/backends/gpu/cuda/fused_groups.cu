// Hopper's grouped products, on the pipeline of fused_gemm.cuh. Those with an activation are in
// fused_mlp.cu.
#include "framework/backends/gpu/cuda/fused_store.cuh"
#include "framework/backends/gpu/cuda/kernels.h"

namespace backspool::gpu {
namespace fused {

/// A weight's gradient in bfloat16.
struct StoreGradient : Store<true> {
  static constexpr bool kGroupsDepth = true;

  BACKSPOOL_DEVICE void run(TileIndex at, ResultTile tile, int thread) const {
    Store<true> own = *this;
    own.out += int64_t{at.group} * rows * columns;
    own.run(at, tile, thread);
  }
};

/// In float32 it would not fit the result's tile, so the consumers store it themselves.
struct StoreFloats : Store<true> {
  static constexpr bool kGroupsDepth = true, kTakesRegisters = true;
  Target to;

  BACKSPOOL_DEVICE void take(TileIndex at, const float (&sums)[kColumns / 2]) const {
    constexpr int kAhead = 4;  // Loads that are in flight together.
    const int row = threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4;
    const int first = at.column * kColumns + threadIdx.x % 4 * 2;
    float* corner = to.as<float>() + (int64_t{at.group} * rows + at.top + row) * columns + first;
    const auto place = [&](int i) {
      const bool exists = row + i / 2 % 2 * 8 < at.height && first + i / 4 * 8 < columns;
      return exists ? reinterpret_cast<float2*>(corner + i / 2 % 2 * 8 * columns + i / 4 * 8)
                    : nullptr;
    };
#pragma unroll
    for (int batch = 0; batch < kColumns / 2; batch += 2 * kAhead) {
      float2 old[kAhead];
#pragma unroll
      for (int a = 0, i = batch; a < kAhead; ++a, i += 2)
        old[a] = to.accumulate && place(i) != nullptr ? *place(i) : float2{};
#pragma unroll
      for (int a = 0, i = batch; a < kAhead; ++a, i += 2) {
        if (place(i) != nullptr) *place(i) = {old[a].x + sums[i], old[a].y + sums[i + 1]};
      }
    }
  }
};

template <class Epilogue>
void launch_gradient(Gpu& gpu, const Epilogue& epilogue, const kernel::Matmul& k) {
  constexpr int kDepth = kDepthOf<Epilogue>;
  const Operands operands{
      .terms = {{matrix_map(k.a, k.k, k.m, kDepth, 64), matrix_map(k.b, k.k, k.n, kDepth, 64)}},
      .rows = int(k.m),
      .across = int(ceil_div(k.n, kColumns)),
      .groups = k.groups};
  launch_clusters(gpu, operands, epilogue, int64_t{k.groups.count} * TileIndex::count(operands));
}

}  // namespace fused

using namespace fused;

bool try_fused_groups(Gpu& gpu, const kernel::Matmul& k) {
  const bool is_narrow = k.c.dtype == DType::bfloat16;
  const int64_t slots = k.a_transposed ? k.k : k.m, other = k.a_transposed ? k.m : k.k;
  if (!is_worth_fusing(gpu, k.a, k.b, slots, k.n, other) || !is_aligned(k.c.data, k.bias.data) ||
      (is_narrow ? k.c.accumulate : !k.a_transposed)) {
    return false;
  }
  const Store<true> store{k.bias.as<bf16>(), k.c.as<bf16>(), int(k.m), int(k.n)};
  if (k.a_transposed) {
    if (k.m < kRows || k.groups.multiple % kDepthOf<StoreGradient> != 0) return false;
    is_narrow ? launch_gradient(gpu, StoreGradient{store}, k)
              : launch_gradient(gpu, StoreFloats{store, k.c}, k);
  } else if (k.b_transposed) {
    launch_gemm(gpu, Store<false>{store.bias, store.out, store.rows, store.columns}, k.a, k.b, k.m,
                k.n, k.k, {}, k.groups);
  } else {
    launch_gemm(gpu, store, k.a, k.b, k.m, k.n, k.k, {}, k.groups);
  }
  return true;
}

}  // namespace backspool::gpu
