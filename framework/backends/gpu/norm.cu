// The residual addition and its norm. A row lives in the registers of a warp or a few, so each
// direction reads and writes every array once: four arrays of traffic, and nothing else.
#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {
namespace {

constexpr int kMostThreads = 512;
constexpr int64_t kMostWidth = 16384;

/// Calls `body(p, column)` for each of this thread's packs of a row.
template <int N, int kPacks, class Body>
BACKSPOOL_DEVICE void each_pack(int width, Body body) {
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const int column = (p * blockDim.x + threadIdx.x) * N;
    if (column < width) body(p, column);
  }
}

/// One row's part of a dropout mask.
class RowMask {
 public:
  template <class Kernel>
  BACKSPOOL_DEVICE RowMask(const Kernel& k, int64_t row)
      : threshold_(k.dropout.threshold()), scale_(k.dropout.scale()) {
    const uint32_t length = k.length;
    stream_ = k.dropout.stream(static_cast<uint32_t>(row) / length);
    first_ = static_cast<uint32_t>(row) % length * k.width;
  }
  template <int N>
  BACKSPOOL_DEVICE void apply(float (&values)[N], int column) const {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      values[j] = Dropout::keeps(stream_, first_ + column + j, threshold_) ? values[j] * scale_ : 0;
    }
  }

 private:
  uint32_t stream_, first_, threshold_;
  float scale_;
};

template <class T>
BACKSPOOL_DEVICE float number_or_one(In number) {
  return number ? float(*number.as<T>()) : 1;
}

template <class T, int N, int kPacks>
BACKSPOOL_DEVICE void apply_post_norm(const kernel::AddNorm& k, int width,
                                      Pack<T, N> (&x)[kPacks]) {
  Pack<T, N> gain[kPacks];
  float squares = 0;
  each_pack<N, kPacks>(width, [&](int p, int column) {
    gain[p] = Pack<T, N>::at(k.post_norm.gain.data, column);
#pragma unroll
    for (int j = 0; j < N; ++j) squares += x[p][j] * x[p][j];
  });
  const float scale = 1 / sqrtf(row_reduce(squares) / k.width + k.post_norm.eps);
  each_pack<N, kPacks>(width, [&](int p, int /*column*/) {
    float y[N];
#pragma unroll
    for (int j = 0; j < N; ++j) y[j] = x[p][j] * scale * k.post_norm.gain_form.of(gain[p][j]);
    x[p] = Pack<T, N>::of(y);
  });
}

template <class T, int N, int kPacks, bool kPostNorm>
__global__ void __launch_bounds__(kMostThreads) add_norm(kernel::AddNorm k) {
  using P = Pack<T, N>;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y, first = row * k.width;
  const int width = row < k.rows ? k.width : 0;
  if (blockIdx.x == 0) {
    each_pack<N, kPacks>(width, [&](int, int column) {
      prefetch_to_l2(k.gain.as<T>() + column);
      if constexpr (kPostNorm) prefetch_to_l2(k.post_norm.gain.as<T>() + column);
    });
  }
  pdl_wait();
  P x[kPacks], residual[kPacks];
  each_pack<N, kPacks>(width, [&](int p, int column) {
    x[p] = P::at(k.delta.data, first + column);
    residual[p] = k.residual ? P::at(k.residual.data, first + column) : P{};
  });
  if constexpr (kPostNorm) apply_post_norm(k, width, x);
  const float factor = number_or_one<T>(k.sum_scale);
  float total = 0, squares = 0;
  each_pack<N, kPacks>(width, [&](int p, int column) {
    float sums[N];
#pragma unroll
    for (int j = 0; j < N; ++j) sums[j] = x[p][j];
    if (k.delta_bias) {
      const P bias = P::at(k.delta_bias.data, column);
#pragma unroll
      for (int j = 0; j < N; ++j) sums[j] += bias[j];
    }
    if (k.dropout) RowMask(k, row).apply(sums, column);
#pragma unroll
    for (int j = 0; j < N; ++j) sums[j] = (sums[j] + residual[p][j]) * factor;
    x[p] = P::of(sums);
    if (k.sum) x[p].put(k.sum.data, first + column);
#pragma unroll
    for (int j = 0; j < N; ++j) total += x[p][j];
  });
  const float mean = k.kind == NormKind::layer ? row_reduce(total) / k.width : 0;
  P gain[kPacks], bias[kPacks];
  each_pack<N, kPacks>(width, [&](int p, int column) {
    gain[p] = P::at(k.gain.data, column);
    bias[p] = k.bias ? P::at(k.bias.data, column) : P{};
#pragma unroll
    for (int j = 0; j < N; ++j) squares += (x[p][j] - mean) * (x[p][j] - mean);
  });
  const float scale = 1 / sqrtf(row_reduce(squares) / k.width + k.eps);
  each_pack<N, kPacks>(width, [&](int p, int column) {
    float y[N];
#pragma unroll
    for (int j = 0; j < N; ++j)
      y[j] = (x[p][j] - mean) * scale * k.gain_form.of(gain[p][j]) + bias[p][j];
    P::of(y).put(k.y.data, first + column);
  });
  if (k.stats != nullptr && threadIdx.x == 0 && width > 0) {
    k.stats[2 * row] = mean;
    k.stats[2 * row + 1] = scale;
  }
}

/// With n the normalised row and g = dy * gain: dx = (g - mean(g) - n * mean(g * n)) / deviation.
/// A thread keeps its columns from row to row, and with them its share of dgain and dbias.
/// Its share of ddelta_bias is in shared memory, as the registers are full. Without kSums, as under
/// LoRA, there are no such shares, and twice as many rows are in flight.
template <class T, int N, int kPacks, bool kSums>
__global__ void __launch_bounds__(kMostThreads)
    add_norm_backward(kernel::AddNormBackward k, float* partial) {
  using P = Pack<T, N>;
  using Floats = Pack<float, N>;
  extern __shared__ __align__(16) float of_row[];
  float* own_row = of_row + threadIdx.y * k.width;
  if constexpr (kSums)
    each_pack<N, kPacks>(k.width, [&](int, int column) { Floats{}.put(own_row, column); });
  pdl_wait();
  float dgain[kPacks][N] = {}, dbias[kPacks][N] = {};
  for (int64_t base = blockIdx.x * blockDim.y; base < k.rows; base += gridDim.x * blockDim.y) {
    const int64_t row = base + threadIdx.y, first = row * k.width;
    const int width = row < k.rows ? k.width : 0;
    P x[kPacks], dy[kPacks], dsum[kPacks];
    each_pack<N, kPacks>(width, [&](int p, int column) {
      x[p] = P::at(k.sum.data, first + column);
      dy[p] = P::at(k.dy.data, first + column);
      dsum[p] = k.dsum ? P::at(k.dsum.data, first + column) : P{};
    });
    const float mean = width > 0 ? k.stats[2 * row] : 0,
                scale = width > 0 ? k.stats[2 * row + 1] : 0;
    float total = 0, along = 0;
    each_pack<N, kPacks>(width, [&](int p, int column) {
      const P gain = P::at(k.gain.data, column);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        const float product = dy[p][j] * (x[p][j] - mean) * scale;
        dgain[p][j] += product * k.gain_form.scale;
        dbias[p][j] += dy[p][j];
        total += dy[p][j] * k.gain_form.of(gain[j]);
        along += product * k.gain_form.of(gain[j]);
      }
    });
    const float shift = k.kind == NormKind::layer ? row_reduce(total) / k.width : 0;
    const float slope = row_reduce(along) / k.width * scale;
    each_pack<N, kPacks>(width, [&](int p, int column) {
      const P gain = P::at(k.gain.data, column);
      float dx[N];
#pragma unroll
      for (int j = 0; j < N; ++j) {
        dx[j] = (dy[p][j] * k.gain_form.of(gain[j]) - shift - (x[p][j] - mean) * slope) * scale +
                dsum[p][j];
      }
      if (k.sum_scale) {
        const float factor = number_or_one<T>(k.sum_scale);
#pragma unroll
        for (int j = 0; j < N; ++j) dx[j] *= factor;
      }
      P::of(dx).put(k.dx.data, first + column);
      if (k.dropout) {
        RowMask(k, row).apply(dx, column);
        P::of(dx).put(k.ddelta.data, first + column);
      }
      if (!kSums || !k.ddelta_bias) return;
      Floats sums = Floats::at(own_row, column);
#pragma unroll
      for (int j = 0; j < N; ++j) sums.words[j] += dx[j];
      sums.put(own_row, column);
    });
  }
  if (!kSums) return;
  const auto share = [&](const float(&sums)[kPacks][N]) {
    each_pack<N, kPacks>(k.width,
                         [&](int p, int column) { Floats::of(sums[p]).put(own_row, column); });
  };
  const auto gather = [&](int which) {
    __syncthreads();
    for (int c = threadIdx.y * blockDim.x + threadIdx.x; c < k.width;
         c += blockDim.x * blockDim.y) {
      float total = 0;
      for (int r = 0; r < blockDim.y; ++r) total += of_row[r * k.width + c];
      partial[(blockIdx.x * 3 + which) * k.width + c] = total;
    }
    __syncthreads();
  };
  if (k.ddelta_bias) gather(2);
  share(dgain);
  gather(0);
  if (k.dbias) {
    share(dbias);
    gather(1);
  }
}

/// Calls `body(type, pack size, packs per thread, threads per row)`.
template <class Body>
void with_row_layout(DType dtype, int64_t width, bool is_packable, Body body) {
  check_limit(width, kMostWidth, "a norm's width");
  with_packs(dtype, is_packable && width % 8 == 0, [&](auto type, auto n) {
    const int64_t packs = width / n;
    const auto spread = [&](auto each) {
      body(type, n, each, round_up(ceil_div(packs, each), kWarp));
    };
    if constexpr (n == 1) {
      spread(Constant<kMostWidth / kMostThreads>());
    } else if (packs <= kWarp) {
      spread(Constant<1>());
    } else if (packs > 2 * kWarp && packs <= 3 * kWarp) {
      spread(Constant<3>());
    } else if (packs <= 2 * kMostThreads) {
      spread(Constant<2>());
    } else {
      spread(Constant<4>());
    }
  });
}

}  // namespace

void run(Gpu& gpu, const kernel::AddNorm& k) {
  const bool aligned = is_aligned(k.residual.data, k.delta.data, k.gain.data, k.bias.data,
                                  k.sum.data, k.y.data, k.delta_bias.data, k.post_norm.gain.data);
  with_row_layout(
      k.y.dtype, k.width, aligned, [&]<class T>(T, auto n, auto packs, int64_t threads) {
        const int64_t rows = ceil_div(128, threads);
        launch_kernel(gpu,
                      k.post_norm.gain ? add_norm<T, n, packs, true> : add_norm<T, n, packs, false>,
                      {dim3(ceil_div(k.rows, rows)), dim3(threads, rows)}, k);
      });
}

void run(Gpu& gpu, const kernel::AddNormBackward& k) {
  const bool aligned =
      is_aligned(k.dy.data, k.dsum.data, k.sum.data, k.gain.data, k.dx.data, k.ddelta.data);
  with_row_layout(
      k.dy.dtype, k.width, aligned, [&]<class T>(T, auto n, auto packs, int64_t threads) {
        if constexpr (n > 1) {
          if (!k.dgain && !k.dbias && !k.ddelta_bias) {
            const int64_t rows = ceil_div(128, threads);
            return launch_kernel(gpu, add_norm_backward<T, n, packs, false>,
                                 {dim3(ceil_div(k.rows, rows)), dim3(threads, rows)}, k, nullptr);
          }
        }
        const auto kernel = add_norm_backward<T, n, packs, true>;
        const int64_t rows = std::max<int64_t>(1, 256 / threads), shared_bytes = rows * k.width * 4;
        int resident = 0;
        check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                  &resident, kernel, threads * rows, std::min<int64_t>(shared_bytes, 32 << 10)),
              "sizing the norm's grid");
        const int64_t blocks =
            std::min<int64_t>(ceil_div(k.rows, rows), resident * gpu.multiprocessors);
        const Scratch<float> partial(gpu, blocks * 3 * k.width);
        launch_kernel(gpu, kernel, {dim3(blocks), dim3(threads, rows), shared_bytes}, k,
                      partial.data());
        finish_column_sums(gpu, partial.data(), blocks, k.width, {k.dgain, k.dbias, k.ddelta_bias});
      });
}

}  // namespace backspool::gpu
