// The portable products with quantised weights. A few rows read the blocks as they are. For more,
// the blocks are expanded into scratch memory, and the product is an ordinary one.
#include "framework/backends/gpu/blocks.cuh"

namespace backspool::gpu {
namespace {

/// A thread fills one share of a brick.
template <class Block>
__global__ void make_bricks(In matrix, Brick<Block>* bricks, int64_t rows, int64_t width) {
  constexpr int kWords = Brick<Block>::kWords;
  pdl_wait();
  const int64_t index = thread_index() / 32, across = width / kBrickWidth;
  const int within = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
  const int64_t row = index / across * kBrickRows + within;
  if (row >= rows) return;
  uint32_t scales = 0;
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const int64_t column = index % across * kBrickWidth + which * kBlockWidth + 8 * part;
    const auto octet = Octet<Block>::at(matrix, width, row, column);
    for (int i = 0; i < kWords; ++i)
      bricks[index].shares[within][part].words[which * kWords + i] = octet.words[i];
    scales |= uint32_t{octet.scale} << 16 * which;
  }
  if (part == 0) bricks[index].scales[within] = scales;
}

/// A thread takes an octet from each of eight rows, whose loads are then in flight together.
template <class Block, class T>
__global__ void expand(In matrix, T* to, int64_t rows, int64_t width) {
  pdl_wait();
  const int64_t top = 8 * thread_index() / width * kBrickRows, column = 8 * thread_index() % width;
  if (top >= rows) return;
  Octet<Block> octets[kBrickRows];
#pragma unroll
  for (int r = 0; r < kBrickRows; ++r)
    octets[r] = Octet<Block>::at(matrix, width, top + r < rows ? top + r : top, column);
#pragma unroll
  for (int r = 0; r < kBrickRows; ++r) {
    float weights[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) weights[i] = octets[r][i];
    if (top + r < rows) Pack<T, 8>::of(weights).put(to, (top + r) * width + column);
  }
}

/// A warp reads one row of the weights, once.
template <class Block, class T>
__global__ void portable_block_gemv(kernel::Matmul k) {
  pdl_wait();
  const int64_t column = thread_index() / kWarp;
  if (column >= k.n) return;
  float sums[kMostGemvRows] = {};
#pragma unroll 4
  for (int64_t p = threadIdx.x % kWarp * 8; p < k.k; p += kWarp * 8) {
    const auto weights = Octet<Block>::at(k.b, k.k, column, p);
#pragma unroll
    for (int r = 0; r < kMostGemvRows; ++r) {
      if (r == k.m) break;
      const auto x = Pack<T, 8>::at(k.a.data, r * k.k + p);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[r] += x[i] * weights[i];
    }
  }
#pragma unroll
  for (int r = 0; r < kMostGemvRows; ++r) {
    if (r == k.m) break;
    const float sum = warp_reduce(sums[r]) + (k.bias ? load(k.bias, column) : 0);
    if (threadIdx.x % kWarp == 0) write(k.c, r * k.n + column, sum);
  }
}

}  // namespace

bool interleave(Gpu& gpu, Out matrix, int64_t rows, int64_t columns) {
  if (!is_quantized(matrix.dtype) || rows % kBrickRows != 0 || columns % kBrickWidth != 0 ||
      !is_aligned(matrix.data)) {
    return false;
  }
  const int64_t row_bytes = bytes_of(matrix.dtype, columns);
  const int64_t band = std::min(rows, round_up(ceil_div(16 << 20, row_bytes), kBrickRows));
  const Scratch<char> copy(gpu, band * row_bytes);
  with_block_type(matrix.dtype, [&]<class Block>(Block) {
    for (int64_t top = 0; top < rows; top += band) {
      const int64_t count = std::min(band, rows - top);
      char* place = matrix.as<char>() + top * row_bytes;
      gpu.device.copy(place, copy.data(), count * row_bytes);
      launch_kernel(gpu, make_bricks<Block>, grid_for(count * columns / 16),
                    In{copy.data(), matrix.dtype}, reinterpret_cast<Brick<Block>*>(place), count,
                    columns);
    }
  });
  // Products read a settled matrix without waiting for the kernels before them.
  check(cudaStreamSynchronize(gpu.stream), "interleaving weights");
  return true;
}

Expanded::Expanded(Gpu& gpu, In matrix, int64_t rows, int64_t width, DType dtype)
    : memory_(gpu, bytes_of(dtype, rows * width)), dtype_(dtype) {
  with_block_type(matrix.dtype, [&]<class Block>(Block) {
    with_type(dtype, [&]<class T>(T) {
      launch_kernel(gpu, expand<Block, T>, grid_for(ceil_div(rows, kBrickRows) * width / 8), matrix,
                    reinterpret_cast<T*>(memory_.data()), rows, width);
    });
  });
}

void multiply_expanded(Gpu& gpu, const kernel::Matmul& k) {
  const Expanded weights(gpu, k.b, k.groups.count * (k.b_transposed ? k.n : k.k),
                         k.b_transposed ? k.k : k.n, k.a.dtype);
  kernel::Matmul plain = k;
  plain.b = weights.array();
  run(gpu, plain);
}

void multiply_blocks(Gpu& gpu, const kernel::Matmul& k) {
  if (k.m > kMostGemvRows || !is_aligned(k.a.data)) return multiply_expanded(gpu, k);
  with_block_type(k.b.dtype, [&]<class Block>(Block) {
    with_type(k.a.dtype, [&]<class T>(T) {
      launch_kernel(gpu, portable_block_gemv<Block, T>, grid_for(k.n * kWarp), k);
    });
  });
}

}  // namespace backspool::gpu
