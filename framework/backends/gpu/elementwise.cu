// The general kernels. Few are on a hot path, so most take their types at run time. A copy or a
// map whose arrays have one type and fall into packs also has a kernel that moves those.
#include "framework/backends/gpu/activation.cuh"

namespace backspool::gpu {
namespace {

__global__ void fill(kernel::Fill k) {
  pdl_wait();
  for (int64_t i = thread_index(); i < k.count; i += int64_t{gridDim.z} * gridDim.x * blockDim.x) {
    if (k.out.dtype == DType::int32) {
      k.out.as<int32_t>()[i] = static_cast<int32_t>(k.value);
    } else {
      store(k.out, i, k.value);
    }
  }
}

__global__ void fill_normal(kernel::FillNormal k) {
  pdl_wait();
  const int64_t i = thread_index();
  if (i < k.count) store(k.out, i, k.deviation * random_normal(k.key, i));
}

__global__ void copy(kernel::Copy k) {
  pdl_wait();
  const int64_t row = thread_index() / k.columns, column = thread_index() % k.columns;
  if (row < k.rows)
    write(k.to, row * k.to_stride + column, load(k.from, row * k.from_stride + column));
}

template <class T>
__global__ void copy_packs(kernel::Copy k) {
  using P = Pack<T, 8>;
  pdl_wait();
  const int64_t row = thread_index() * 8 / k.columns, column = thread_index() * 8 - row * k.columns;
  if (row >= k.rows) return;
  const int64_t to = row * k.to_stride + column;
  const P from = P::at(k.from.data, row * k.from_stride + column);
  if (!k.to.accumulate) return from.put(k.to.data, to);
  const P old = P::at(k.to.data, to);
  float sums[8];
#pragma unroll
  for (int j = 0; j < 8; ++j) sums[j] = from[j] + old[j];
  P::of(sums).put(k.to.data, to);
}

BACKSPOOL_DEVICE float apply(const kernel::Map& k, float a, float b) {
  using Function = kernel::Map::Function;
  switch (k.function) {
    case Function::identity:
      return a;
    case Function::sigmoid:
      return 1 / (1 + expf(-a));
    case Function::tanh:
      return tanhf(a);
    case Function::relu:
      return a < 0 ? 0 : a;
    case Function::add:
      return a + b;
    case Function::subtract:
      return a - b;
    case Function::multiply:
      return a * b;
    case Function::sigmoid_backward:
      return a * b * (1 - b);
    case Function::tanh_backward:
      return a * (1 - b * b);
    case Function::relu_backward:
      return b > 0 ? a : 0;
    case Function::geglu:
      return activate<Activation::gelu_tanh, float>(a).value * b;
    case Function::gelu_backward:
      return a * activate<Activation::gelu_tanh, float>(b).slope;
    case Function::soft_cap:
      return capped<float>(a, k.cap);
    case Function::soft_cap_backward:
      return a * cap_slope(b, k.cap);
  }
  __builtin_unreachable();
}

__global__ void map(kernel::Map k) {
  pdl_wait();
  const int64_t i = thread_index();
  if (i >= k.count) return;
  store(k.out, i, k.scale * apply(k, load(k.a, i), k.b ? load(k.b, i % k.b_count) : 0));
}

/// For a `b` that does not repeat.
template <class T>
__global__ void map_packs(kernel::Map k) {
  using P = Pack<T, 8>;
  pdl_wait();
  const int64_t i = thread_index() * 8;
  if (i >= k.count) return;
  const P a = P::at(k.a.data, i), b = k.b ? P::at(k.b.data, i) : P{};
  float values[8];
#pragma unroll
  for (int j = 0; j < 8; ++j) values[j] = k.scale * apply(k, a[j], b[j]);
  P::of(values).put(k.out.data, i);
}

template <class T, int N>
__global__ void drop(kernel::Drop k) {
  pdl_wait();
  const int64_t at = thread_index() * N, row = at / k.columns;
  if (row >= k.rows) return;
  const uint32_t stream = k.dropout.stream(row / k.length);
  const uint32_t first = row % k.length * k.width + k.first_column + at % k.columns;
  const auto x = Pack<T, N>::at(k.x.data, at);
  const auto old = k.out.accumulate ? Pack<T, N>::at(k.out.data, at) : Pack<T, N>{};
  float sums[N];
#pragma unroll
  for (int j = 0; j < N; ++j) {
    const bool is_kept = Dropout::keeps(stream, first + j, k.dropout.threshold());
    sums[j] = old[j] + (is_kept ? x[j] * k.dropout.scale() : 0);
  }
  Pack<T, N>::of(sums).put(k.out.data, at);
}

__global__ void softmax(kernel::Softmax k) {
  pdl_wait();
  const int64_t row = block_index();
  if (row >= k.rows) return;
  const int64_t first = row * k.columns + threadIdx.x, end = (row + 1) * k.columns;
  float top = -INFINITY, total = 0;
  for (int64_t i = first; i < end; i += blockDim.x) top = fmaxf(top, load(k.x, i));
  top = row_reduce(top, Max());
  for (int64_t i = first; i < end; i += blockDim.x) total += expf(load(k.x, i) - top);
  total = row_reduce(total);
  for (int64_t i = first; i < end; i += blockDim.x) store(k.y, i, expf(load(k.x, i) - top) / total);
}

__global__ void softmax_backward(kernel::SoftmaxBackward k) {
  pdl_wait();
  const int64_t row = block_index();
  if (row >= k.rows) return;
  const int64_t first = row * k.columns + threadIdx.x, end = (row + 1) * k.columns;
  float along = 0;
  for (int64_t i = first; i < end; i += blockDim.x) along += load(k.y, i) * load(k.dy, i);
  along = row_reduce(along);
  for (int64_t i = first; i < end; i += blockDim.x) {
    store(k.dx, i, load(k.y, i) * (load(k.dy, i) - along));
  }
}

/// For the kernels whose types no op has checked.
void check_float(In array) {
  with_float_type(array.dtype, [](auto) {});
}

/// Of two arrays, of which the second may be absent.
bool fall_into_packs(In a, In b) {
  return a.dtype != DType::float16 && (!b || b.dtype == a.dtype) && is_aligned(a.data, b.data);
}

Grid block_per_row(int64_t rows, int64_t columns) {
  const auto threads = static_cast<int>(std::min<int64_t>(round_up(columns, kWarp), 512));
  return grid_for(rows * threads, threads);
}

}  // namespace

void run(Gpu& gpu, const kernel::Fill& k) {
  if (k.value == 0 && k.count > 1 << 20) {
    return check(cudaMemsetAsync(k.out.data, 0, k.count * size_of(k.out.dtype), gpu.stream),
                 "fill");
  }
  launch_kernel(gpu, fill, grid_for(ceil_div(k.count, 4)), k);
}

void run(Gpu& gpu, const kernel::FillNormal& k) {
  check_float(k.out);
  launch_kernel(gpu, fill_normal, grid_for(k.count), k);
}

void run(Gpu& gpu, const kernel::Copy& k) {
  check_float(k.from);
  check_float(k.to);
  if (!fall_into_packs(k.from, k.to) || (k.columns | k.from_stride | k.to_stride) % 8 != 0)
    return launch_kernel(gpu, copy, grid_for(k.rows * k.columns), k);
  with_type(k.to.dtype, [&]<class T>(T) {
    launch_kernel(gpu, copy_packs<T>, grid_for(k.rows * k.columns / 8), k);
  });
}

void run(Gpu& gpu, const kernel::Map& k) {
  const bool repeats = k.b && k.b_count != k.count;
  if (repeats || k.count % 8 != 0 || !fall_into_packs(k.a, k.b) || !fall_into_packs(k.a, k.out))
    return launch_kernel(gpu, map, grid_for(k.count), k);
  with_type(k.a.dtype,
            [&]<class T>(T) { launch_kernel(gpu, map_packs<T>, grid_for(k.count / 8), k); });
}

void run(Gpu& gpu, const kernel::Drop& k) {
  with_packs(k.x.dtype, k.columns % 8 == 0 && is_aligned(k.x.data, k.out.data),
             [&]<class T>(T, auto n) {
               launch_kernel(gpu, drop<T, n>, grid_for(k.rows * k.columns / n), k);
             });
}

void run(Gpu& gpu, const kernel::Softmax& k) {
  launch_kernel(gpu, softmax, block_per_row(k.rows, k.columns), k);
}

void run(Gpu& gpu, const kernel::SoftmaxBackward& k) {
  launch_kernel(gpu, softmax_backward, block_per_row(k.rows, k.columns), k);
}

#ifndef BACKSPOOL_NVIDIA_KERNELS
void run(Gpu& /*gpu*/, const kernel::Quantize& /*k*/) { reject_type(DType::float8_e4m3); }
void run(Gpu& /*gpu*/, const kernel::QuantizedActivation& /*k*/) {
  reject_type(DType::float8_e4m3);
}
#endif

}  // namespace backspool::gpu
