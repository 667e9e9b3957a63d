// The MLP's activation, where no product has it built in.
#include "framework/backends/gpu/activation.cuh"
#include "framework/backends/gpu/blocks.cuh"
#include "framework/backends/gpu/vendor.h"

namespace backspool::gpu {
namespace {

template <Activation kKind, class T, int N>
__global__ void activation_forward(kernel::MlpUp k) {
  pdl_wait();
  const int64_t row = thread_index() * N / k.hidden, column = thread_index() * N % k.hidden;
  if (row >= k.rows) return;
  const auto inputs = ActivationInputs<kKind, T, N>::at(k.pre.data, row, column, k.hidden);
  inputs.output().put(k.out.data, row * k.hidden + column);
}

/// `out` holds the output's gradient on entry. A thread keeps its columns from row to row.
template <Activation kKind, class T, int N>
__global__ void activation_backward(kernel::MlpDownBackward k, float* partial) {
  using Inputs = ActivationInputs<kKind, T, N>;
  pdl_wait();
  const int64_t column = thread_index() * N;
  if (column >= k.hidden) return;
  float sums[Inputs::kParts][N] = {};
  for (int64_t row = blockIdx.y; row < k.rows; row += gridDim.y) {
    Inputs inputs = Inputs::at(k.pre.data, row, column, k.hidden);
    const int64_t at = row * k.hidden + column;
    inputs.differentiate(Pack<T, N>::at(k.out.data, at), sums).put(k.out.data, at);
    inputs.put(k.pre.data, row, column, k.hidden);
  }
  if (!k.dbias) return;
  for (int i = 0; i < Inputs::kParts; ++i) {
    Pack<float, N>::of(sums[i]).put(partial, (blockIdx.y * Inputs::kParts + i) * k.hidden + column);
  }
}

}  // namespace

void run(Gpu& gpu, const kernel::MlpUp& arguments) {
  if (gpu.vendor->run(gpu, arguments)) return;
  kernel::MlpUp k = arguments;
  const int64_t wide = k.hidden * inputs_per_output(k.activation);
  if (is_quantized(k.weight.dtype) && k.rows > kMostBlockRows) {
    const Expanded weight(gpu, k.weight, k.groups.count * wide, k.width, k.x.dtype);
    k.weight = weight.array();
    return run(gpu, k);  // The vendor may have a fused product for these.
  }
  const Scratch<char> temporary(gpu, k.pre ? 0 : k.rows * wide * size_of(k.out.dtype));
  if (!k.pre) k.pre = {temporary.data(), k.out.dtype};
  run(gpu, k.product(k.pre));
  with_activation(k.activation, [&](auto kind) {
    with_packs(k.out.dtype, k.hidden % 8 == 0 && is_aligned(k.pre.data, k.out.data),
               [&]<class T>(T, auto n) {
                 launch_kernel(gpu, activation_forward<decltype(kind)::value, T, n>,
                               grid_for(k.rows * k.hidden / n), k);
               });
  });
}

void run(Gpu& gpu, const kernel::MlpDownBackward& arguments) {
  kernel::MlpDownBackward k = arguments;
  const int64_t wide = k.hidden * inputs_per_output(k.activation);
  if (k.groups && k.dbias) {
    k.dbias = {};
    run(gpu, k);
    return run(gpu, kernel::ColumnSum{k.pre, arguments.dbias, k.rows, wide, k.groups});
  }
  if (gpu.vendor->run(gpu, k)) return;
  if (is_quantized(k.down_weight.dtype)) {
    const Expanded weight(gpu, k.down_weight, k.groups.count * k.width, k.hidden, k.dy.dtype);
    k.down_weight = weight.array();
    return run(gpu, k);
  }
  const Scratch<char> temporary(gpu, k.out ? 0 : k.rows * k.hidden * size_of(k.dy.dtype));
  if (!k.out) k.out = {temporary.data(), k.dy.dtype};
  run(gpu, k.product(k.out));
  with_activation(k.activation, [&](auto kind) {
    with_packs(k.out.dtype, k.hidden % 8 == 0 && is_aligned(k.pre.data, k.out.data),
               [&]<class T>(T, auto n) {
                 const int64_t across = ceil_div(k.hidden, 64 * n);
                 const int64_t bands =
                     std::clamp<int64_t>(16 * gpu.multiprocessors / across, 1, k.rows);
                 const Scratch<float> partial(gpu, k.dbias ? bands * wide : 0);
                 launch_kernel(gpu, activation_backward<decltype(kind)::value, T, n>,
                               {dim3(across, bands), 64}, k, partial.data());
                 if (k.dbias) finish_column_sums(gpu, partial.data(), bands, wide, {k.dbias});
               });
  });
}

}  // namespace backspool::gpu
