// The kernels of top-k gradient compression.
#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {
namespace {

constexpr unsigned kThreads = 512;

__global__ void __launch_bounds__(kThreads) histogram(kernel::Histogram k) {
  __shared__ unsigned bins[kernel::Histogram::kBins];
  for (int i = threadIdx.x; i < k.kBins; i += kThreads) bins[i] = 0;
  __syncthreads();
  pdl_wait();
  for (int64_t i = thread_index(); i < k.count; i += int64_t{gridDim.x} * kThreads) {
    const uint32_t bin = k.bin_of(__float_as_uint(k.x[i]));
    if (bin < k.kBins) atomicAdd(&bins[bin], 1U);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < k.kBins; i += kThreads) {
    const unsigned long long count = bins[i];
    if (count > 0) atomicAdd(reinterpret_cast<unsigned long long*>(k.counts + i), count);
  }
}

__global__ void sparsify(kernel::Sparsify k) {
  pdl_wait();
  const int64_t i = thread_index();
  if (i >= k.count) return;
  const float x = k.held[i];
  const bool leaves = fabsf(x) >= k.threshold;
  k.out[i] = leaves ? x : 0;
  if (leaves) k.held[i] = 0;
}

/// A block walks one chunk.
__global__ void __launch_bounds__(kThreads) compact(kernel::Compact k) {
  constexpr int kEach = 8;
  pdl_wait();
  const int64_t first = blockIdx.x * k.chunk,
                count = k.count - first < k.chunk ? k.count - first : k.chunk;
  int found = 0;
  for (int step = 0; step < count; step += kThreads * kEach) {
    const int own = step + threadIdx.x * kEach;
    float values[kEach];
    int mine = 0, total = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      values[i] = own + i < count ? k.x[first + own + i] : 0;
      mine += values[i] != 0;
    }
    int64_t at = found + exclusive_scan(mine, total);
    found += total;
    if (k.entries == nullptr) continue;
    at += k.starts[blockIdx.x];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (values[i] != 0) k.entries[at++] = {uint32_t(own + i), values[i]};
    }
  }
  if (k.counts != nullptr && threadIdx.x == 0) k.counts[blockIdx.x] = found;
}

}  // namespace

void run(Gpu& gpu, const kernel::Histogram& k) {
  const unsigned blocks = std::clamp<int64_t>(k.count / 16384, 1, 4 * gpu.multiprocessors);
  launch_kernel(gpu, histogram, {blocks, kThreads}, k);
}

void run(Gpu& gpu, const kernel::Sparsify& k) {
  launch_kernel(gpu, sparsify, grid_for(k.count), k);
}

void run(Gpu& gpu, const kernel::Compact& k) {
  launch_kernel(gpu, compact, {dim3(ceil_div(k.count, k.chunk)), kThreads}, k);
}

}  // namespace backspool::gpu
