// The embedding. Backward sorts the tokens by id and sums each id's run in order, so its result
// repeats, and its time does not depend on how often an id occurs.
#include <bit>

#include "framework/backends/gpu/blocks.cuh"
#include "framework/backends/gpu/vendor.h"

namespace backspool::gpu {
namespace {

template <class T, int N>
__global__ void look_up(kernel::Embedding k) {
  pdl_wait();
  const int64_t row = thread_index() * N / k.width, column = thread_index() * N % k.width;
  if (row >= k.batch * k.length) return;
  const int64_t id = k.ids[row] - k.first_id, token = id * k.width + column;
  const bool is_held = id >= 0 && id < k.table_rows;
  const int64_t place = row % k.length * k.width + column;
  float sums[N];
  if constexpr (N == 1) {
    sums[0] = (is_held ? k.scale * load_weight(k.table, k.width, id, column) : 0) +
              (k.positions ? load(k.positions, place) : 0);
  } else {
    const auto a = is_held ? Pack<T, N>::at(k.table.data, token) : Pack<T, N>{};
    const auto b = k.positions ? Pack<T, N>::at(k.positions.data, place) : Pack<T, N>{};
#pragma unroll
    for (int j = 0; j < N; ++j) sums[j] = k.scale * a[j] + b[j];
  }
  Pack<T, N>::of(sums).put(k.out.data, row * k.width + column);
}

/// A token's row of the table, above its own number. Those outside the table sort last.
__global__ void make_sort_keys(kernel::EmbeddingBackward k, uint64_t* sort_keys) {
  pdl_wait();
  const int64_t i = thread_index();
  if (i >= k.rows) return;
  const int64_t id = k.ids[i] - k.first_id;
  sort_keys[i] = (id >= 0 && id < k.table_rows ? id : k.table_rows) << 32 | i;
}

/// One layer of a bitonic sort, in the form in which the lesser always goes first, so that
/// `count` need not be a power of two.
__global__ void order_pairs(uint64_t* sort_keys, int64_t count, int64_t partner_bits) {
  pdl_wait();
  const int64_t i = thread_index(), other = i ^ partner_bits;
  if (other < i || other >= count || sort_keys[i] < sort_keys[other]) return;
  const uint64_t larger = sort_keys[i];
  sort_keys[i] = sort_keys[other];
  sort_keys[other] = larger;
}

void sort_in_place(Gpu& gpu, uint64_t* sort_keys, int64_t count) {
  for (int64_t half = 1; half < count; half *= 2) {
    launch_kernel(gpu, order_pairs, grid_for(count), sort_keys, count, 2 * half - 1);
    for (int64_t step = half / 2; step > 0; step /= 2) {
      launch_kernel(gpu, order_pairs, grid_for(count), sort_keys, count, step);
    }
  }
}

constexpr int kPiece = 32;

struct Sorted {
  const uint64_t* sort_keys;
  float* carried;  ///< [pieces, width]: each piece's part of a run that began in an earlier one.

  BACKSPOOL_DEVICE int32_t id(int64_t i) const { return sort_keys[i] >> 32; }
  BACKSPOOL_DEVICE int32_t row(int64_t i) const { return static_cast<int32_t>(sort_keys[i]); }
};

/// No other thread of the kernel adds to that element.
BACKSPOOL_DEVICE void add_to_table(Out table, int64_t i, float term) {
  if (table.dtype == DType::float32) {
    atomicAdd(table.as<float>() + i, term);  // Only an addition that need not be waited for.
  } else {
    table.as<bf16>()[i] = bf16(add_stochastically(float(table.as<bf16>()[i]), term, i));
  }
}

/// A thread walks one column of a piece of the sorted tokens.
template <class T>
__global__ void add_pieces(kernel::EmbeddingBackward k, Sorted sorted) {
  pdl_wait();
  const int64_t first = int64_t{blockIdx.x} * kPiece,
                column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= k.width || sorted.id(first) == k.table_rows) return;
  float values[kPiece];
  int32_t ids[kPiece + 1];
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    const bool is_inside = first + i < k.rows;
    ids[i] = is_inside ? sorted.id(first + i) : -1;
    values[i] =
        is_inside ? k.scale * float(k.dy.as<T>()[sorted.row(first + i) * k.width + column]) : 0;
  }
  ids[kPiece] = -1;
  const int32_t carried_id = first > 0 ? sorted.id(first - 1) : -1;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    sum += values[i];
    if (ids[i] == ids[i + 1]) continue;
    if (ids[i] == carried_id) {
      sorted.carried[blockIdx.x * k.width + column] = sum;
    } else if (ids[i] < k.table_rows) {
      add_to_table(k.dtable, ids[i] * k.width + column, sum);
    }
    sum = 0;
  }
}

/// The first piece that a run carries into adds up all of that run's carried parts.
__global__ void add_carried(kernel::EmbeddingBackward k, Sorted sorted) {
  pdl_wait();
  const int64_t piece = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
  if (piece == 0) return;
  const int32_t id = sorted.id(piece * kPiece);
  if (id == k.table_rows || sorted.id(piece * kPiece - 1) != id) return;
  if (piece > 1 && sorted.id((piece - 1) * kPiece - 1) == id) return;
  int64_t end = piece;
  for (int more = blockDim.x; more == blockDim.x; end += more) {
    const int64_t next = end + threadIdx.x;
    more = __syncthreads_count(next < gridDim.x && sorted.id(next * kPiece) == id);
  }
  if (column >= k.width) return;
  float sum = 0;
#pragma unroll 16
  for (int64_t p = piece; p < end; ++p) sum += sorted.carried[p * k.width + column];
  add_to_table(k.dtable, id * k.width + column, sum);
}

}  // namespace

void run(Gpu& gpu, const kernel::Embedding& k) {
  const bool is_packable = k.width % 8 == 0 && k.table.dtype == k.out.dtype &&
                           is_aligned(k.table.data, k.positions.data, k.out.data);
  with_packs(k.out.dtype, is_packable, [&]<class T>(T, auto n) {
    launch_kernel(gpu, look_up<T, n>, grid_for(k.batch * k.length * k.width / n), k);
  });
}

void run(Gpu& gpu, const kernel::EmbeddingBackward& k) {
  check_limit(k.rows, INT32_MAX, "the tokens of a batch");
  const int64_t pieces = ceil_div(k.rows, kPiece);
  const Scratch<uint64_t> sort_keys(gpu, k.rows), spare(gpu, k.rows);
  const Scratch<float> carried(gpu, pieces * k.width);
  launch_kernel(gpu, make_sort_keys, grid_for(k.rows), k, sort_keys.data());
  const int bits = std::bit_width(static_cast<uint64_t>(k.table_rows));
  const bool is_in_spare = gpu.vendor->sort(gpu, sort_keys.data(), spare.data(), k.rows, bits);
  if (!is_in_spare) sort_in_place(gpu, sort_keys.data(), k.rows);

  const Sorted sorted{(is_in_spare ? spare : sort_keys).data(), carried.data()};
  const Grid grid{dim3(pieces, ceil_div(k.width, 128)), 128};
  with_type(k.dy.dtype, [&]<class T>(T) { launch_kernel(gpu, add_pieces<T>, grid, k, sorted); });
  launch_kernel(gpu, add_carried, grid, k, sorted);
}

}  // namespace backspool::gpu
