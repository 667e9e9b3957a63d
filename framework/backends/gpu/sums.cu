// Sums over everything and over rows. Blocks leave partial sums, which are then added in a fixed
// order: atomic additions would make the result differ from run to run.
#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {
namespace {

template <class T, int N>
__global__ void __launch_bounds__(512) sum(kernel::Sum k, float* partial, unsigned* ticket) {
  pdl_wait();
  float total = 0;
#pragma unroll 4
  for (int64_t i = thread_index() * N; i < k.count; i += int64_t{gridDim.x} * blockDim.x * N) {
    const auto x = Pack<T, N>::at(k.x.data, i);
    float part = 0;
#pragma unroll
    for (int j = 0; j < N; ++j) part += k.squares ? x[j] * x[j] : x[j];
    total += part;
  }
  total = row_reduce(total);
  if (gridDim.x > 1) {
    if (threadIdx.x == 0) partial[blockIdx.x] = total;
    if (!is_last_block(ticket, gridDim.x)) return;
    total = 0;
    for (int i = threadIdx.x; i < gridDim.x; i += blockDim.x) total += partial[i];
    total = row_reduce(total);
  }
  if (threadIdx.x == 0) write(k.out, 0, total * k.scale.get());
}

constexpr int kSumRows = 8;

/// A block sums one band of rows, for a warp's width of packs.
template <class T, int N>
__global__ void __launch_bounds__(kWarp* kSumRows) column_sum(kernel::ColumnSum k, float* partial) {
  __shared__ float of_row[kSumRows][kWarp * N];
  pdl_wait();
  const int64_t first = int64_t{blockIdx.x} * kWarp * N, column = first + threadIdx.x * N;
  float sums[N] = {};
  if (column < k.columns) {
#pragma unroll 8
    for (int64_t r = blockIdx.y * kSumRows + threadIdx.y; r < k.rows; r += gridDim.y * kSumRows) {
      const auto x = Pack<T, N>::at(k.x.data, r * k.columns + column);
#pragma unroll
      for (int j = 0; j < N; ++j) sums[j] += x[j];
    }
  }
#pragma unroll
  for (int j = 0; j < N; ++j) of_row[threadIdx.y][threadIdx.x * N + j] = sums[j];
  __syncthreads();
  const int mine = threadIdx.y * kWarp + threadIdx.x;
  if (mine >= kWarp * N || first + mine >= k.columns) return;
  float total = 0;
  for (int r = 0; r < kSumRows; ++r) total += of_row[r][mine];
  if (gridDim.y == 1) return write(k.out, first + mine, total);
  partial[blockIdx.y * k.columns + first + mine] = total;
}

constexpr int kFinishColumns = 8, kFinishBands = 64;

struct Targets {
  Target each[3];
};

__global__ void finish(const float* partial, int64_t bands, int64_t columns, Targets targets) {
  __shared__ float of_band[kFinishBands][kFinishColumns];
  pdl_wait();
  const Target out = targets.each[blockIdx.y];
  if (!out) return;
  const int64_t column = thread_index();
  float total = 0;
#pragma unroll 8
  for (int64_t band = threadIdx.y; band < bands && column < columns; band += kFinishBands) {
    total += partial[(band * gridDim.y + blockIdx.y) * columns + column];
  }
  of_band[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y != 0 || column >= columns) return;
#pragma unroll
  for (int band = 1; band < kFinishBands; ++band) total += of_band[band][threadIdx.x];
  write(out, column, total);
}

/// A thread adds up one column of one group.
__global__ void group_sums(kernel::ColumnSum k) {
  pdl_wait();
  const int64_t column = thread_index(), group = blockIdx.y;
  if (column >= k.columns) return;
  float sum = 0;
#pragma unroll 8
  for (int64_t row = k.groups.offsets[group]; row < k.groups.offsets[group + 1]; ++row)
    sum += load(k.x, row * k.columns + column);
  write(k.out, group * k.columns + column, sum);
}

}  // namespace

void finish_column_sums(Gpu& gpu, const float* partial, int64_t bands, int64_t columns,
                        std::initializer_list<Target> targets) {
  if (std::none_of(targets.begin(), targets.end(), [](Target to) { return bool(to); })) return;
  Targets all;
  std::copy(targets.begin(), targets.end(), all.each);
  const dim3 blocks(ceil_div(columns, kFinishColumns), targets.size());
  launch_kernel(gpu, finish, {blocks, dim3(kFinishColumns, kFinishBands)}, partial, bands, columns,
                all);
}

void run(Gpu& gpu, const kernel::Sum& k) {
  const unsigned blocks = std::clamp<int64_t>(k.count / 16384, 1, 4 * gpu.multiprocessors);
  const Scratch<float> partial(gpu, blocks);
  with_packs(k.x.dtype, k.count % 8 == 0 && is_aligned(k.x.data), [&]<class T>(T, auto n) {
    launch_kernel(gpu, sum<T, n>, {blocks, 512}, k, partial.data(), gpu.tickets);
  });
}

void run(Gpu& gpu, const kernel::ColumnSum& k) {
  if (k.groups)
    return launch_kernel(gpu, group_sums, {dim3(ceil_div(k.columns, 128), k.groups.count), 128}, k);
  with_packs(k.x.dtype, k.columns % 8 == 0 && is_aligned(k.x.data), [&]<class T>(T, auto n) {
    const int64_t across = ceil_div(k.columns, kWarp * n);
    const int64_t bands =
        std::clamp<int64_t>(4 * gpu.multiprocessors / across, 1, ceil_div(k.rows, 64));
    const Scratch<float> partial(gpu, bands * k.columns);
    launch_kernel(gpu, column_sum<T, n>, {dim3(across, bands), dim3(kWarp, kSumRows)}, k,
                  partial.data());
    if (bands > 1) finish_column_sums(gpu, partial.data(), bands, k.columns, {k.out});
  });
}

}  // namespace backspool::gpu
