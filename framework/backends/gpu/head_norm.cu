// QK-norm, backward. Forward rides with RoPE, in attention.cu and attention_decode.cu. With
// n = x / rms(x) for one head,
//
//   dgain = the sum of dy * n      dx = (gain * dy - n * mean(gain * dy * n)) / rms(x)
//
// A few neighbouring lanes hold a head in registers, so x and dy are read once and dx replaces dy.
#include <bit>

#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {
namespace {

constexpr int kThreads = 256, kWidest = 512;

/// blockIdx.y is 0 for the queries, 1 for the keys and 2 for any values, which have no gain. A
/// thread has kEach elements, in packs of N.
template <class T, int N, int kEach>
__global__ void __launch_bounds__(kThreads)
    head_norm_backward(kernel::HeadNormBackward k, int lanes, float* partial) {
  using P = Pack<T, N>;
  __shared__ float of_thread[kThreads * kEach];
  pdl_wait();
  const int size = k.shape.head_size, together = kThreads / lanes;
  const int part = blockIdx.y;
  const unsigned heads = part == 0 ? k.shape.heads : k.shape.kv_heads, items = k.rows * heads;
  const int64_t start = part == 0 ? 0 : k.shape.query_width() + (part - 1) * k.shape.kv_width();
  const int64_t width = k.norm.width(k.shape);
  const auto column = [&](int j) { return (j / N * lanes + int(threadIdx.x) % lanes) * N + j % N; };
  float gain[kEach], dgain[kEach] = {};
#pragma unroll
  for (int j = 0; j < kEach; ++j) {
    const In stored = part == 0 ? k.norm.query_gain : k.norm.key_gain;
    gain[j] = column(j) >= size ? 0 : part == 2 ? 1 : load(stored, column(j)) + k.norm.gain_offset;
  }

  for (unsigned first = blockIdx.x * together; first < items; first += gridDim.x * together) {
    const unsigned item = first + threadIdx.x / lanes;
    const int64_t row = item / heads, at = start + item % heads * size;
    T* gradient = k.dqkv.as<T>() + row * k.shape.qkv_width() + at;
    P x[kEach / N], dy[kEach / N];
#pragma unroll
    for (int p = 0; p < kEach / N; ++p) {
      const bool is_held = item < items && column(p * N) < size;
      x[p] = is_held ? P::at(k.norm.inputs.data, row * width + at + column(p * N)) : P{};
      dy[p] = is_held ? P::at(gradient, column(p * N)) : P{};
    }
    float squares = 0, along = 0;
#pragma unroll
    for (int j = 0; j < kEach; ++j) {
      squares += x[j / N][j % N] * x[j / N][j % N];
      along += x[j / N][j % N] * dy[j / N][j % N] * gain[j];
    }
    const float scale = rsqrtf(warp_reduce(squares, Add(), lanes) / size + k.norm.eps);
    along = warp_reduce(along, Add(), lanes) * scale * scale / size;
#pragma unroll
    for (int p = 0; p < kEach / N; ++p) {
      if (item >= items || column(p * N) >= size) continue;
      float dx[N];
#pragma unroll
      for (int j = 0; j < N; ++j) {
        dgain[p * N + j] += dy[p][j] * x[p][j] * scale;
        dx[j] = (dy[p][j] * gain[p * N + j] - x[p][j] * along) * scale;
      }
      P::of(dx).put(gradient, column(p * N));
    }
  }

  if (part == 2) return;
#pragma unroll
  for (int j = 0; j < kEach; ++j)
    of_thread[threadIdx.x / lanes * lanes * kEach + column(j)] = dgain[j];
  __syncthreads();
  for (int c = threadIdx.x; c < size; c += kThreads) {
    float sum = 0;
    for (int i = 0; i < together; ++i) sum += of_thread[i * lanes * kEach + c];
    partial[(blockIdx.x * 2 + blockIdx.y) * size + c] = sum;
  }
}

}  // namespace

void run(Gpu& gpu, const kernel::HeadNormBackward& k) {
  const int64_t size = k.shape.head_size, items = k.rows * k.shape.heads;
  check_limit(size, kWidest, "the size of a normalised head");
  check_limit(items, INT32_MAX, "a batch's normalised heads");
  const int each = size <= kWidest / 2 ? 8 : 16,
            lanes = std::bit_ceil(unsigned(ceil_div(size, each)));
  const int64_t bands = std::clamp<int64_t>(items * lanes / kThreads, 1, 8 * gpu.multiprocessors);
  const Scratch<float> partial(gpu, bands * 2 * size);
  const bool is_packable = size % 8 == 0 && is_aligned(k.dqkv.data, k.norm.inputs.data);
  with_packs(k.dqkv.dtype, is_packable, [&]<class T>(T, auto n) {
    launch_kernel(gpu, each == 8 ? head_norm_backward<T, n, 8> : head_norm_backward<T, n, 16>,
                  {dim3(bands, k.norm.has_values ? 3 : 2), kThreads}, k, lanes, partial.data());
  });
  finish_column_sums(gpu, partial.data(), bands, size, {k.dquery_gain, k.dkey_gain});
}

}  // namespace backspool::gpu
