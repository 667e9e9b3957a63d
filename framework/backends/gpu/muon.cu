// The passes of Muon that are not products. optimizers/muon.cpp puts them together.
#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {
namespace {

/// Where element i of a patch lies in the matrix of directions.
BACKSPOOL_DEVICE int64_t place_of(const kernel::MuonPatch& patch, int64_t i) {
  if (patch.stride == patch.columns) return i;
  return i / patch.columns * patch.stride + i % patch.columns;
}

template <class T, int N>
__global__ void muon_momentum(kernel::MuonMomentum k) {
  using Floats = Pack<float, N>;
  pdl_wait();
  const int64_t i = thread_index() * N;
  if (i >= k.patch.rows * k.patch.columns) return;
  const Floats grads = Floats::at(k.grads, i);
  Floats momentum = Floats::at(k.momentum, i);
  float direction[N] = {};
  if (isfinite(*k.patch.squared_norm)) {
    const float clip = k.patch.scalars->clip_scale(*k.patch.squared_norm);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const float grad = grads[j] * clip;
      momentum.words[j] += (1 - k.beta) * (grad - momentum[j]);
      direction[j] = grad + k.beta * (momentum[j] - grad);
    }
    momentum.put(k.momentum, i);
  }
  Pack<T, N>::of(direction).put(k.patch.direction.data, place_of(k.patch, i));
}

template <class T, int N>
__global__ void muon_step(kernel::MuonStep k) {
  pdl_wait();
  const int64_t i = thread_index() * N;
  if (i >= k.patch.rows * k.patch.columns) return;
  auto weights = Pack<float, N>::at(k.weights, i);
  const auto direction = Pack<T, N>::at(k.patch.direction.data, place_of(k.patch, i));
  if (!isfinite(*k.patch.squared_norm)) return;
  const float rate = k.patch.scalars->learning_rate * k.rate_factor;
#pragma unroll
  for (int j = 0; j < N; ++j) {
    weights.words[j] =
        (1 - rate * k.weight_decay) * weights[j] - rate * k.step_factor * direction[j];
  }
  weights.put(k.weights, i);
  if (k.rounded) Pack<bf16, N>::of(weights.words).put(k.rounded.data, i);
}

/// The blocks of a row run twice: first each leaves its part's sum of squares, and then each adds
/// those up and scales its part.
template <class T, int N>
__global__ void __launch_bounds__(256)
    normalize_rows(kernel::NormalizeRows k, float* partial, bool scales) {
  pdl_wait();
  T* row = k.x.as<T>() + blockIdx.x * k.columns;
  float* parts = partial + blockIdx.x * gridDim.y;
  float squares = 0, scale = 0;
  if (scales) {
    for (int i = threadIdx.x; i < gridDim.y; i += blockDim.x) squares += parts[i];
    scale = 1 / fmaxf(sqrtf(row_reduce(squares)), k.least);
  }
#pragma unroll 4
  for (int64_t i = (blockIdx.y * blockDim.x + threadIdx.x) * N; i < k.columns;
       i += gridDim.y * blockDim.x * N) {
    const auto x = Pack<T, N>::at(row, i);
    float scaled[N];
#pragma unroll
    for (int j = 0; j < N; ++j) squares += x[j] * x[j], scaled[j] = x[j] * scale;
    if (scales) Pack<T, N>::of(scaled).put(row, i);
  }
  if (scales) return;
  squares = row_reduce(squares);
  if (threadIdx.x == 0) parts[blockIdx.y] = squares;
}

/// Calls `body` with the directions' type, how many elements to move at once, and the grid.
template <class Body>
void with_patch(const kernel::MuonPatch& patch, bool are_others_aligned, Body body) {
  const bool is_packable = are_others_aligned && is_aligned(patch.direction.data) &&
                           patch.columns % 8 == 0 && patch.stride % 8 == 0;
  with_packs(patch.direction.dtype, is_packable,
             [&](auto type, auto n) { body(type, n, grid_for(patch.rows * patch.columns / n)); });
}

}  // namespace

void run(Gpu& gpu, const kernel::MuonMomentum& k) {
  with_patch(k.patch, is_aligned(k.grads, k.momentum), [&]<class T>(T, auto n, Grid grid) {
    launch_kernel(gpu, muon_momentum<T, n>, grid, k);
  });
}

void run(Gpu& gpu, const kernel::MuonStep& k) {
  with_patch(k.patch, is_aligned(k.weights, k.rounded.data),
             [&]<class T>(T, auto n, Grid grid) { launch_kernel(gpu, muon_step<T, n>, grid, k); });
}

void run(Gpu& gpu, const kernel::NormalizeRows& k) {
  const int64_t parts = std::clamp<int64_t>(k.columns / 8192, 1, 1024);
  const Scratch<float> partial(gpu, k.rows * parts);
  with_packs(k.x.dtype, k.columns % 8 == 0 && is_aligned(k.x.data), [&]<class T>(T, auto n) {
    for (const bool scales : {false, true}) {
      launch_kernel(gpu, normalize_rows<T, n>, {dim3(k.rows, parts), 256}, k, partial.data(),
                    scales);
    }
  });
}

}  // namespace backspool::gpu
