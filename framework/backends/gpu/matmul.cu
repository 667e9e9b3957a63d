// The portable matrix products, for any type and layout: a tiled GEMM with split-K, and a GEMV.
// Both also take groups.
#include <utility>

#include "framework/backends/gpu/adapter.cuh"
#include "framework/backends/gpu/blocks.cuh"
#include "framework/backends/gpu/groups.cuh"
#include "framework/backends/gpu/vendor.h"

namespace backspool::gpu {
namespace {

constexpr int kThreads = 256, kSide = 128, kDepth = 16;

/// kDepth steps of kSide rows of `a`, or of kSide columns of `b`.
using Panel = float[kDepth][kSide + 4];

/// An operand as [outer, depth], whichever way it is stored.
struct Operand {
  In array;
  int64_t outer, depth;
  bool runs_along_depth;
};

/// A thread's part of a panel, on its way from memory. Neighbours read neighbours.
template <class T>
struct Fetched {
  static constexpr int kEach = kSide * kDepth / kThreads;
  T values[kEach];

  int within, ahead;            ///< Of the first value,
  int within_step, ahead_step;  ///< and from each to the next.

  BACKSPOOL_DEVICE explicit Fetched(const Operand& x)
      : within(x.runs_along_depth ? threadIdx.x / kDepth : threadIdx.x % kSide),
        ahead(x.runs_along_depth ? threadIdx.x % kDepth : threadIdx.x / kSide),
        within_step(x.runs_along_depth ? kThreads / kDepth : 0),
        ahead_step(x.runs_along_depth ? 0 : kThreads / kSide) {}

  BACKSPOOL_DEVICE void read(const Operand& x, int64_t first, int64_t step, int64_t end) {
    const int64_t o = first + within, p = step + ahead;
    const int64_t stride = within_step * x.depth + ahead_step * x.outer;
    const T* from = x.array.as<T>() + (x.runs_along_depth ? o * x.depth + p : p * x.outer + o);
    const int rows = x.outer - o < kSide ? x.outer - o : kSide,
              steps = end - p < kDepth ? end - p : kDepth;
#pragma unroll
    for (int i = 0; i < kEach; ++i, from += stride) {
      values[i] = i * within_step < rows && i * ahead_step < steps ? *from : T(0.0F);
    }
  }
  BACKSPOOL_DEVICE void put(Panel& panel) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      panel[ahead + i * ahead_step][within + i * within_step] = float(values[i]);
  }
};

/// A thread's 64 sums of a block's tile, as [u][v][i]. With 64 lanes, a warp owns a quarter of the
/// tile, and [u][v] is one of the matrix cores' 16 x 16. Otherwise a thread owns 8 rows by 8
/// columns.
struct Sums {
  Quad values[4][4] = {};

  BACKSPOOL_DEVICE static int row(int u, int i) {
    const int t = threadIdx.x;
    return kWarp == 64 ? t / 128 * 64 + u * 16 + t % 64 / 16 * 4 + i : u / 2 * 64 + t / 16 * 4 + i;
  }
  BACKSPOOL_DEVICE static int column(int u, int v) {
    const int t = threadIdx.x;
    return kWarp == 64 ? t / 64 % 2 * 64 + v * 16 + t % 16 : u % 2 * 64 + t % 16 * 4 + v;
  }

  template <class T>
  BACKSPOOL_DEVICE void add(const Panel& a, const Panel& b) {
    if constexpr (kWarp == 64) {
      const int step = threadIdx.x % 64 / 16 * 4, own = threadIdx.x / 128 * 64 + threadIdx.x % 16;
      Quad left[4], right[4];
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        left[n / 4][n % 4] = a[step + n % 4][own + n / 4 * 16];
        right[n / 4][n % 4] = b[step + n % 4][column(0, n / 4)];
      }
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        mfma<T>(values[n / 4][n % 4], left[n / 4], right[n % 4]);
      }
    } else {
#pragma unroll 4
      for (int p = 0; p < kDepth; ++p) {
#pragma unroll
        for (int n = 0; n < 64; ++n) {
          const int u = n / 16, v = n / 4 % 4, i = n % 4;
          values[u][v][i] += a[p][row(u, i)] * b[p][column(u, v)];
        }
      }
    }
  }
};

BACKSPOOL_DEVICE void put_result(const kernel::Matmul& k, int64_t row, int64_t column, float sum) {
  write(k.c, row * k.n + column, k.bias ? sum + load(k.bias, column) : sum);
}

/// The tile at (top, side), over a part of the depth. With `partial`, its sums are left there.
template <class T, class Weight>
BACKSPOOL_DEVICE void multiply_tile(const kernel::Matmul& k, int64_t top, int64_t side,
                                    int64_t begin, int64_t end, float* partial) {
  __shared__ __align__(16) Panel left, right;
  const Operand a{k.a, k.m, k.k, !k.a_transposed}, b{k.b, k.n, k.k, k.b_transposed};
  Sums sums;
  Fetched<T> next_a(a);
  Fetched<Weight> next_b(b);
  next_a.read(a, top, begin, end);
  next_b.read(b, side, begin, end);
  for (int64_t step = begin; step < end; step += kDepth) {
    __syncthreads();
    next_a.put(left);
    next_b.put(right);
    __syncthreads();
    next_a.read(a, top, step + kDepth, end);
    next_b.read(b, side, step + kDepth, end);
    sums.add<T>(left, right);
  }
#pragma unroll
  for (int n = 0; n < 64; ++n) {
    const int u = n / 16, v = n % 4, i = n / 4 % 4;
    const int64_t row = top + Sums::row(u, i), column = side + Sums::column(u, v);
    if (row >= k.m || column >= k.n) continue;
    if (partial == nullptr) {
      put_result(k, row, column, sums.values[u][v][i]);
    } else {
      partial[(blockIdx.y * k.m + row) * k.n + column] = sums.values[u][v][i];
    }
  }
}

/// With `partial` this is split-K, in which blockIdx.y takes a part of the depth.
template <class T, class Weight>
__global__ void __launch_bounds__(kThreads, 2) gemm(kernel::Matmul k, float* partial) {
  pdl_wait();
  const int64_t across = ceil_div(k.n, kSide), span = round_up(ceil_div(k.k, gridDim.y), kDepth);
  const int64_t begin = blockIdx.y * span, end = begin + span < k.k ? begin + span : k.k;
  multiply_tile<T, Weight>(k, blockIdx.x / across * kSide, blockIdx.x % across * kSide, begin, end,
                           partial);
}

/// For a weight's gradient, blockIdx.y is the group.
template <class T, class Weight>
__global__ void __launch_bounds__(kThreads) grouped_gemm(kernel::Matmul all) {
  pdl_wait();
  const int across = ceil_div(all.n, kSide), index = blockIdx.x / across;
  const GroupTile tile = all.a_transposed ? GroupTile{int(blockIdx.y), index * kSide}
                                          : GroupTile::find(all.groups, index, kSide);
  if (tile.group < 0) return;
  const kernel::Matmul k = all.of_group(tile.group);
  multiply_tile<T, Weight>(k, tile.top, blockIdx.x % across * kSide, 0, k.k, nullptr);
}

__global__ void reduce_split_k(kernel::Matmul k, const float* partial, int splits) {
  pdl_wait();
  const int64_t i = thread_index();
  if (i >= k.m * k.n) return;
  float sum = 0;
  for (int split = 0; split < splits; ++split) sum += partial[split * k.m * k.n + i];
  put_result(k, i / k.n, i % k.n, sum);
}

/// For decoding: a warp reads one row of the weights, once. With groups, blockIdx.y picks a few
/// rows of one.
template <bool kIsGrouped>
__global__ void gemv(kernel::Matmul k) {
  pdl_wait();
  if constexpr (kIsGrouped) {
    const GroupTile tile = GroupTile::find(k.groups, blockIdx.y, kMostGemvRows);
    if (tile.group < 0) return;
    k = k.of_group(tile.group);
    k.a.skip(tile.top * k.k);
    k.c.skip(tile.top * k.n);
    k.m -= tile.top;
  }
  const int64_t column = thread_index() / kWarp;
  if (column >= k.n) return;
  float sums[kMostGemvRows] = {};
#pragma unroll 4
  for (int64_t p = threadIdx.x % kWarp; p < k.k; p += kWarp) {
    const float weight =
        kIsGrouped ? load_weight(k.b, k.k, column, p) : load(k.b, column * k.k + p);
#pragma unroll
    for (int r = 0; r < kMostGemvRows; ++r)
      sums[r] += r < k.m ? load(k.a, r * k.k + p) * weight : 0;
  }
#pragma unroll
  for (int r = 0; r < kMostGemvRows; ++r) {
    const float sum = warp_reduce(sums[r]);
    if (r < k.m && threadIdx.x % kWarp == 0) put_result(k, r, column, sum);
  }
}

/// Calls `body` with a value of each operand's type.
template <class Body>
void with_operand_types(const kernel::Matmul& k, Body body) {
  with_type(k.a.dtype, [&]<class T>(T) {
    with_float_type(k.b.dtype, [&]<class Weight>(Weight) {
      if constexpr (std::is_same_v<T, float> || std::is_same_v<T, Weight>) {
        body(T{}, Weight{});
      } else {
        reject_type(k.b.dtype);
      }
    });
  });
}

void multiply_groups(Gpu& gpu, kernel::Matmul k) {
  if (const kernel::LowRank term = std::exchange(k.adapter, {})) {
    multiply_groups(gpu, k);
    return multiply_groups(gpu, {.a = term.left,
                                 .b = term.right.parts[0].matrix,
                                 .c = {k.c, true},
                                 .m = k.m,
                                 .n = k.n,
                                 .k = term.right.rank,
                                 .b_transposed = !term.is_backward,
                                 .groups = k.groups});
  }
  if (gpu.vendor->run(gpu, k)) return;
  if (has_thin_groups(k)) {
    Grid grid = grid_for(k.n * kWarp);
    grid.blocks.y = most_tiles(k, kMostGemvRows);
    return launch_kernel(gpu, gemv<true>, grid, k);
  }
  if (is_quantized(k.b.dtype)) return multiply_expanded(gpu, k);
  const int64_t across = ceil_div(k.n, kSide);
  const dim3 blocks = k.a_transposed ? dim3(ceil_div(k.m, kSide) * across, k.groups.count)
                                     : dim3(most_tiles(k, kSide) * across);
  with_operand_types(k, [&]<class T, class Weight>(T, Weight) {
    launch_kernel(gpu, grouped_gemm<T, Weight>, {blocks, kThreads}, k);
  });
}

}  // namespace

void run(Gpu& gpu, const kernel::Matmul& k) {
  if (k.groups) return multiply_groups(gpu, k);
  if (is_quantized(k.b.dtype) && (k.m > kMostBlockRows || !k.b_transposed))
    return multiply_expanded(gpu, k);
  if (gpu.vendor->run(gpu, k)) return;
  if (k.adapter) return run(gpu, after_term(gpu, k));
  if (is_quantized(k.b.dtype)) return multiply_blocks(gpu, k);
  if (k.m <= kMostGemvRows && k.b_transposed)
    return launch_kernel(gpu, gemv<false>, grid_for(k.n * kWarp), k);
  // A weight's gradient has few tiles and a great depth, so the depth is split too.
  const int64_t tiles = ceil_div(k.m, kSide) * ceil_div(k.n, kSide);
  const int splits = std::clamp<int64_t>(2 * gpu.multiprocessors / tiles, 1, ceil_div(k.k, 256));
  const Scratch<float> partial(gpu, splits > 1 ? splits * k.m * k.n : 0);
  with_operand_types(k, [&]<class T, class Weight>(T, Weight) {
    launch_kernel(gpu, gemm<T, Weight>, {dim3(tiles, splits), kThreads}, k,
                  splits > 1 ? partial.data() : nullptr);
  });
  if (splits > 1)
    launch_kernel(gpu, reduce_split_k, grid_for(k.m * k.n), k, partial.data(), splits);
}

void run(Gpu& gpu, const kernel::BatchedMatmul& k) {
  if (!gpu.vendor->run(gpu, k)) k.in_steps([&](const auto& step) { run(gpu, step); });
}

}  // namespace backspool::gpu
