// The passes of Muon that are not products. optimizers/muon.cpp puts them together.
#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {
namespace {

/// Where element i of a patch lies in the matrix of directions.
BACKSPOOL_DEVICE int64_t place_of(const kernel::MuonPatch& patch, int64_t i) {
  if (patch.stride == patch.columns) return i;
  return i / patch.columns * patch.stride + i % patch.columns;
}

/// T is the directions' type, and State that of the other arrays.
template <class T, class State, int N>
__global__ void muon_momentum(kernel::MuonMomentum k) {
  using Numbers = Pack<State, N>;
  pdl_wait();
  const int64_t i = thread_index() * N;
  if (i >= k.patch.rows * k.patch.columns) return;
  const Numbers grads = Numbers::at(k.grads.data, i), old = Numbers::at(k.momentum.data, i);
  float direction[N] = {};
  if (isfinite(*k.patch.squared_norm)) {
    const float clip = k.patch.scalars->clip_scale(*k.patch.squared_norm);
    float momentum[N];
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const float grad = grads[j] * clip;
      momentum[j] = old[j] + (1 - k.beta) * (grad - old[j]);
      direction[j] = grad + k.beta * (momentum[j] - grad);
      if constexpr (std::is_same_v<State, bf16>)
        momentum[j] = Rounding(k.patch.counter(i + j)).of_state(momentum[j]);
    }
    Numbers::of(momentum).put(k.momentum.data, i);
  }
  Pack<T, N>::of(direction).put(k.patch.direction.data, place_of(k.patch, i));
}

template <class T, class State, int N>
__global__ void muon_step(kernel::MuonStep k) {
  pdl_wait();
  const int64_t i = thread_index() * N;
  if (i >= k.patch.rows * k.patch.columns) return;
  const auto old = Pack<State, N>::at(k.weights.data, i);
  const auto direction = Pack<T, N>::at(k.patch.direction.data, place_of(k.patch, i));
  if (!isfinite(*k.patch.squared_norm)) return;
  const float rate = k.patch.scalars->learning_rate * k.rate_factor;
  float weights[N];
#pragma unroll
  for (int j = 0; j < N; ++j) {
    weights[j] = (1 - rate * k.weight_decay) * old[j] - rate * k.step_factor * direction[j];
    if constexpr (std::is_same_v<State, bf16>)
      weights[j] = Rounding(k.patch.counter(i + j)).of_weight(weights[j]);
  }
  Pack<State, N>::of(weights).put(k.weights.data, i);
  if (k.rounded) Pack<bf16, N>::of(weights).put(k.rounded.data, i);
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
    for (int j = 0; j < N; ++j) {
      squares += x[j] * x[j];
      scaled[j] = x[j] * scale;
    }
    if (scales) Pack<T, N>::of(scaled).put(row, i);
  }
  if (scales) return;
  squares = row_reduce(squares);
  if (threadIdx.x == 0) parts[blockIdx.y] = squares;
}

/// Calls `body` with the directions' type, that of the other two arrays, how many elements to move
/// at once, and the grid.
template <class Body>
void with_patch(const kernel::MuonPatch& patch, In one, In other, Body body) {
  const bool is_packable = is_aligned(one.data, other.data, patch.direction.data) &&
                           patch.columns % 8 == 0 && patch.stride % 8 == 0;
  with_packs(patch.direction.dtype, is_packable, [&](auto type, auto n) {
    const Grid grid = grid_for(patch.rows * patch.columns / n);
    with_type(one.dtype, [&](auto state) { body(type, state, n, grid); });
  });
}

}  // namespace

void run(Gpu& gpu, const kernel::MuonMomentum& k) {
  with_patch(k.patch, k.grads, k.momentum, [&]<class T, class State>(T, State, auto n, Grid grid) {
    launch_kernel(gpu, muon_momentum<T, State, n>, grid, k);
  });
}

void run(Gpu& gpu, const kernel::MuonStep& k) {
  with_patch(k.patch, k.weights, k.rounded, [&]<class T, class State>(T, State, auto n, Grid grid) {
    launch_kernel(gpu, muon_step<T, State, n>, grid, k);
  });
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
