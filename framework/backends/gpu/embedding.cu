// The embedding. Backward sorts the tokens by id and sums each id's run in order, so its result
// repeats, and its time does not depend on how often an id occurs.
#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {
namespace {

template <class T, int N>
__global__ void look_up(kernel::Embedding k) {
  wait_for_inputs();
  const int64_t row = thread_index() * N / k.width, column = thread_index() * N % k.width;
  if (row >= k.batch * k.length) return;
  const int64_t token = k.ids[row] * k.width + column;
  const int64_t place = ((k.start != nullptr ? *k.start : 0) + row % k.length) * k.width + column;
  float sums[N];
  if constexpr (N == 1) {
    sums[0] = load(k.table, token) + (k.places ? load(k.places, place) : 0);
  } else {
    const auto a = Pack<T, N>::at(k.table.data, token);
    const auto b = k.places ? Pack<T, N>::at(k.places.data, place) : Pack<T, N>{};
#pragma unroll
    for (int j = 0; j < N; ++j) sums[j] = a[j] + b[j];
  }
  Pack<T, N>::of(sums).put(k.out.data, row * k.width + column);
}

__global__ void count_up(int32_t* numbers, int64_t count) {
  wait_for_inputs();
  if (thread_index() < count) numbers[thread_index()] = thread_index();
}

constexpr int kPiece = 32;

struct Sorted {
  const int32_t* ids;
  const int32_t* rows;
  float* carried;  ///< [pieces, width]: each piece's part of a run that began in an earlier one.
};

/// A thread walks one column of a piece of the sorted tokens.
template <class T>
__global__ void add_pieces(kernel::EmbeddingBackward k, Sorted sorted) {
  wait_for_inputs();
  const int64_t first = int64_t{blockIdx.x} * kPiece,
                column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= k.width) return;
  float values[kPiece];
  int32_t ids[kPiece + 1];
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    const bool is_inside = first + i < k.rows;
    ids[i] = is_inside ? sorted.ids[first + i] : -1;
    values[i] = is_inside ? float(k.dy.as<T>()[sorted.rows[first + i] * k.width + column]) : 0;
  }
  ids[kPiece] = -1;
  const int32_t carried_id = first > 0 ? sorted.ids[first - 1] : -1;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    sum += values[i];
    if (ids[i] == ids[i + 1]) continue;
    if (ids[i] == carried_id) {
      sorted.carried[blockIdx.x * k.width + column] = sum;
    } else {
      // No other thread adds here; an atomic is only the addition that need not be waited for.
      atomicAdd(&k.dtable[ids[i] * k.width + column], sum);
    }
    sum = 0;
  }
}

/// The first piece that a run carries into adds up all of that run's carried parts.
__global__ void add_carried(kernel::EmbeddingBackward k, Sorted sorted) {
  wait_for_inputs();
  const int64_t piece = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
  if (piece == 0) return;
  const int32_t id = sorted.ids[piece * kPiece];
  if (sorted.ids[piece * kPiece - 1] != id) return;
  if (piece > 1 && sorted.ids[(piece - 1) * kPiece - 1] == id) return;
  int64_t end = piece;
  for (int more = blockDim.x; more == blockDim.x; end += more) {
    const int64_t next = end + threadIdx.x;
    more = __syncthreads_count(next < gridDim.x && sorted.ids[next * kPiece] == id);
  }
  if (column >= k.width) return;
  float sum = 0;
#pragma unroll 16
  for (int64_t p = piece; p < end; ++p) sum += sorted.carried[p * k.width + column];
  k.dtable[id * k.width + column] += sum;
}

}  // namespace

void run(Gpu& gpu, const kernel::Embedding& k) {
  const bool is_packable = k.width % 8 == 0 && k.table.dtype == k.out.dtype &&
                           is_aligned(k.table.data, k.places.data, k.out.data);
  with_packs(k.out.dtype, is_packable, [&]<class T>(T, auto n) {
    start(gpu, look_up<T, n>, grid_for(k.batch * k.length * k.width / n), k);
  });
}

void run(Gpu& gpu, const kernel::EmbeddingBackward& k) {
  check_limit(k.rows, INT32_MAX, "the tokens of a batch");
  const int64_t pieces = ceil_div(k.rows, kPiece);
  const Scratch<int32_t> numbers(gpu, k.rows), ids(gpu, k.rows), rows(gpu, k.rows);
  const Scratch<float> carried(gpu, pieces * k.width);
  start(gpu, count_up, grid_for(k.rows), numbers.data(), k.rows);
  size_t bytes = 0;
  const auto sort = [&](void* workspace) {
    const int bits = std::bit_width(static_cast<uint64_t>(k.table_rows - 1) | 1);
    check(
        cub::DeviceRadixSort::SortPairs(workspace, bytes, k.ids, ids.data(), numbers.data(),
                                        rows.data(), static_cast<int>(k.rows), 0, bits, gpu.stream),
        "sorting tokens");
  };
  sort(nullptr);  // Only asks for the workspace's size.
  sort(Scratch<char>(gpu, bytes).data());

  const Sorted sorted{ids.data(), rows.data(), carried.data()};
  const Grid grid{dim3(pieces, ceil_div(k.width, 128)), 128};
  with_type(k.dy.dtype, [&]<class T>(T) { start(gpu, add_pieces<T>, grid, k, sorted); });
  start(gpu, add_carried, grid, k, sorted);
}

}  // namespace backspool::gpu
