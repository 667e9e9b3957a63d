// The loss and its gradient, a block for each row. The first pass keeps the row in shared memory,
// as far as it fits, so that the logits are read once and overwritten once.
#include "framework/backends/gpu/activation.cuh"
#include "framework/backends/gpu/blocks.cuh"
#include "framework/backends/gpu/vendor.h"

namespace backspool::gpu {
namespace {

template <class T, int N, bool kCaps>
__global__ void __launch_bounds__(512, 2) cross_entropy(kernel::CrossEntropy k, int kept) {
  using P = Pack<T, N>;
  constexpr int kAhead = 4;
  extern __shared__ __align__(16) char row_copy[];
  pdl_wait();
  T* row = k.logits.as<T>() + blockIdx.x * k.columns;
  const int columns = k.columns, classes = k.classes, step = blockDim.x * N;
  const int target = k.targets[blockIdx.x];
  const auto logit = [&](float stored) { return kCaps ? capped<T>(stored, k.cap) : stored; };
  const auto widen = [&](const P& pack, int column, float(&x)[N]) {
#pragma unroll
    for (int j = 0; j < N; ++j) x[j] = logit(pack[j]);
    if (column + N <= classes) return;
#pragma unroll
    for (int j = 0; j < N; ++j) x[j] = column + j < classes ? x[j] : -INFINITY;
  };

  // An online softmax: each thread rescales its sum of exp(x - max) whenever its maximum rises.
  float own_max = -3e38F, total = 0;
  for (int first = threadIdx.x * N; first < columns; first += kAhead * step) {
    P packs[kAhead];
#pragma unroll
    for (int a = 0; a < kAhead; ++a) {
      if (first + a * step < columns) packs[a] = P::at(row, first + a * step);
    }
#pragma unroll
    for (int a = 0; a < kAhead; ++a) {
      const int column = first + a * step;
      if (column >= columns) break;
      if (column < kept) packs[a].put(row_copy, column);
      float x[N], new_max = own_max;
      widen(packs[a], column, x);
#pragma unroll
      for (int j = 0; j < N; ++j) new_max = fmaxf(new_max, x[j]);
      total *= fast_exp2((own_max - new_max) * kLog2e);
      own_max = new_max;
#pragma unroll
      for (int j = 0; j < N; ++j) total += fast_exp2((x[j] - own_max) * kLog2e);
    }
  }
  const float target_logit = target >= 0 && target < classes ? logit(float(row[target])) : NAN;
  const float row_max = row_reduce(own_max, Max());
  total = row_reduce(total * fast_exp2((own_max - row_max) * kLog2e));
  if (threadIdx.x == 0)
    k.losses[blockIdx.x] = target < 0 ? 0 : logf(total) + (row_max - target_logit);

  if (k.argmax != nullptr) {
    ArgMax best;
    for (int c = threadIdx.x; c < classes; c += blockDim.x) best.raise(ArgMax::of(row[c], c));
    best = best.best_of_row();
    if (threadIdx.x == 0) k.argmax[blockIdx.x] = best.index();
  }
  if (!k.write_gradient) return;
  __syncthreads();
  const float scale = k.scale_of(blockIdx.x), factor = target < 0 ? 0 : scale / total;
#pragma unroll 2
  for (int column = threadIdx.x * N; column < columns; column += step) {
    float x[N], slopes[N];
    widen(column < kept ? P::at(row_copy, column) : P::at(row, column), column, x);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      slopes[j] = kCaps ? fmaxf(cap_slope(x[j], k.cap), 0) : 1;  // Padding's would be infinite.
      x[j] = fast_exp2((x[j] - row_max) * kLog2e) * factor;
    }
    if (target >= column && target < column + N) {
#pragma unroll
      for (int j = 0; j < N; ++j) x[j] -= column + j == target ? scale : 0;
    }
#pragma unroll
    for (int j = 0; j < N; ++j) x[j] *= slopes[j];
    P::of(x).put(row, column);
  }
}

}  // namespace

void run(Gpu& gpu, const kernel::CrossEntropy& k) {
  check_limit(k.columns, 1 << 30, "the classes of a loss");
  with_packs(
      k.logits.dtype, k.columns % 8 == 0 && is_aligned(k.logits.data), [&]<class T>(T, auto n) {
        // Two blocks on a multiprocessor take turns at reading and writing.
        const int64_t room = (gpu.shared_bytes / 2 - 2048) / sizeof(T) / 8 * 8;
        const int kept = k.write_gradient ? std::min(k.columns, room) : 0;
        const unsigned threads =
            std::min<int64_t>(round_up(ceil_div(k.columns, 4 * n), kWarp), 512);
        launch_kernel(gpu, k.cap != 0 ? cross_entropy<T, n, true> : cross_entropy<T, n, false>,
                      {dim3(k.rows), threads, kept * int64_t{sizeof(T)}}, k, kept);
      });
}

void run(Gpu& gpu, const kernel::HeadLoss& k) {
  if (is_quantized(k.head.dtype) && k.dx) {
    const Expanded head(gpu, k.head, k.loss.columns, k.width, k.x.dtype);
    kernel::HeadLoss plain = k;
    plain.head = head.array();
    return run(gpu, plain);
  }
  if (!gpu.vendor->run(gpu, k)) k.in_steps([&](const auto& step) { run(gpu, step); });
}

}  // namespace backspool::gpu
