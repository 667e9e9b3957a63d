// Decoding on tensor cores, for batches: see ../attention_decode.cuh. With grouped queries, several
// query heads read one key head. A block takes up to 8 of them, as the columns of one small
// product, so each key and value crosses the memory bus once, and costs almost no instructions.
//
// The block's four warps each take 16 positions of every tile of 64, and need not wait for each
// other: each has its own ring of cp.async stages, and its own online softmax.
#include "framework/backends/gpu/attention_decode.cuh"
#include "framework/backends/gpu/cuda/kernels.h"
#include "framework/backends/gpu/cuda/tensor_cores.cuh"

namespace backspool::gpu {
namespace {

constexpr int kRows = 16, kWarps = kKeyTile / kRows, kHeads = 8;
constexpr int kLeastTiles = 2;  ///< For each split.

/// Heads are padded with zeros to D columns.
template <int D>
struct WarpRing {
  using Tile = SharedTile<kRows, D>;
  static constexpr int kStages = D == 64    ? 3
                                 : D == 128 ? 2
                                            : 1,
                       kBytes = kStages * 2 * Tile::kBytes;

  uint32_t address;

  BACKSPOOL_DEVICE Tile keys(int step) const {
    return {address + step % kStages * 2 * Tile::kBytes};
  }
  BACKSPOOL_DEVICE Tile values(int step) const { return {keys(step).address + Tile::kBytes}; }

  /// Starts loading the positions from `first` on. Those that the cache lacks are zeros.
  BACKSPOOL_DEVICE void fetch(const Decode& k, const CachedHead& cached, int step, int first,
                              int page) const {
    if (first <= cached.position) {
      const int64_t top = cached.offset(k.keys, page, first);
#pragma unroll
      for (int i = 0; i < kRows * D / 8; i += kWarp) {
        const int piece = i + threadIdx.x % kWarp, row = piece / (D / 8),
                  column = piece % (D / 8) * 8;
        const bool exists = first + row < cached.position && column < k.keys.size;
        const int64_t at = top + (exists ? row * k.keys.size + column : 0);
        cp_async(keys(step).chunk(row, column), k.keys.array.as<bf16>() + at, exists);
        cp_async(values(step).chunk(row, column), k.values.array.as<bf16>() + at, exists);
      }
    }
    if (first + kKeyTile > cached.position) pdl_launch_dependents();
    cp_async_commit();
  }
};

template <int D>
__global__ void __launch_bounds__(kWarps* kWarp, D == 64   ? 4
                                                 : D < 512 ? 3
                                                           : 1)
    grouped_decode(const __grid_constant__ Decode k) {
  using Ring = WarpRing<D>;
  extern __shared__ __align__(128) char decode_memory[];
  __shared__ __align__(16) bf16 token[2 + kHeads][D];  // The key, the value, and the queries.
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, size = k.keys.size;
  const int groups = ceil_div(k.gqa_ratio, kHeads), group = blockIdx.x % groups;
  const int sequence = blockIdx.x / groups / k.keys.count;
  prefetch_constants<bf16>(k);
  const CachedHead cached(k, sequence, blockIdx.x / groups % k.keys.count);
  const int first_head = cached.head * k.gqa_ratio + group * kHeads;
  const int heads = min(kHeads, k.gqa_ratio - group * kHeads);
  const int position = cached.position, oldest = k.first_key(position);
  const int tiles = position / kKeyTile - oldest / kKeyTile + 1;
  const int splits = min(int(gridDim.y), int(ceil_div(tiles, kLeastTiles)));
  if (blockIdx.y >= splits) return;
  const auto first_of = [&](int step) {
    return (oldest / kKeyTile + int(blockIdx.y) + step * splits) * kKeyTile + warp * kRows;
  };
  char* memory = decode_memory + warp * Ring::kBytes;
  const Ring ring{shared_address(memory)};
  int pages[Ring::kStages];
#pragma unroll
  for (int step = 0; step < Ring::kStages; ++step)
    pages[step] = cached.page_of(k.keys, first_of(step));
#pragma unroll
  for (int step = 0; step < Ring::kStages; ++step)
    ring.fetch(k, cached, step, first_of(step), pages[step]);

  pdl_wait_alone();
  for (int i = warp; i < 2 + heads; i += kWarps) {
    take_head<D>(k, i < 2 ? Part(i + 1) : Part::query, sequence, first_head + i - 2, cached,
                 token[i], i < 2 && blockIdx.y == 0 && group == 0);
  }
  __syncthreads();
  // Both products are transposed, so a thread's sums are of two neighbouring heads, in rows that
  // are 8 apart: of positions in the first, and of a head's elements in the second.
  const int row = lane / 4, pair = lane % 4 * 2;
  uint32_t queries[D / 8] = {};
#pragma unroll
  for (int c = 0; c < D; c += 8) {
    if (row < heads && c < size)
      queries[c / 8] = *reinterpret_cast<const uint32_t*>(&token[2 + row][c + pair]);
  }

  float sums[D / 4] = {}, maxima[2] = {kLowestScore, kLowestScore}, totals[2] = {};
  const auto over_rows = [](float value, auto op) {
#pragma unroll
    for (int lanes = 4; lanes < kWarp; lanes *= 2) value = op(value, shuffle_xor(value, lanes));
    return value;
  };
  for (int step = 0, first = first_of(0); first <= position; first = first_of(++step)) {
    const int ahead = first_of(step + Ring::kStages), page = cached.page_of(k.keys, ahead);
    cp_async_wait<Ring::kStages - 1>();
    __syncwarp();
    if (position < first + kRows) {  // The new token may not have reached the cache.
      const int which = lane / 16;
      const auto tile = which == 0 ? ring.keys(step) : ring.values(step);
      for (int column = lane % 16 * 8; column < size; column += 16 * 8) {
        Pack<bf16, 8>::at(token[which], column)
            .put(memory + (tile.chunk(position - first, column) - ring.address), 0);
      }
      __syncwarp();
    }
    float dots[2][4] = {};  // Two short chains take less time than a long one.
#pragma unroll
    for (int c = 0; c < D; c += 16) {
      uint32_t m[4];
      ldmatrix(m, ring.keys(step).chunk(lane % 16, c + lane / 16 * 8));
      mma(dots[c / 16 % 2], m, queries[c / 8], queries[c / 8 + 1]);
    }
    float weights[4], rescale[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_seen = Interval{oldest, position}.contains(first + row + i / 2 * 8);
      weights[i] = is_seen ? (dots[0][i] + dots[1][i]) * (k.scale * kLog2e) : -INFINITY;
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float risen = fmaxf(maxima[h], over_rows(fmaxf(weights[h], weights[h + 2]), Max()));
      rescale[h] = fast_exp2(maxima[h] - risen);
      maxima[h] = risen;
      weights[h] = fast_exp2(weights[h] - risen);
      weights[h + 2] = fast_exp2(weights[h + 2] - risen);
      totals[h] = totals[h] * rescale[h] + weights[h] + weights[h + 2];
    }
    const uint32_t upper = movmatrix(pack_pair(weights[0], weights[1]));
    const uint32_t lower = movmatrix(pack_pair(weights[2], weights[3]));
#pragma unroll
    for (int c = 0; c < D; c += 16) {
      uint32_t m[4];
      ldmatrix<true>(m, ring.values(step).chunk(lane / 16 * 8 + lane % 8, c + (lane & 8)));
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[c / 4 + i] *= rescale[i % 2];
      mma(sums + c / 4, m, upper, lower);
    }
    __syncwarp();
    ring.fetch(k, cached, step + Ring::kStages, ahead, page);
  }

  // Each warp leaves its records where its ring was.
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    float* record = reinterpret_cast<float*>(memory) + (pair + h) * (size + 2);
    const float total = over_rows(totals[h], Add());
#pragma unroll
    for (int c = 0; c < D; c += 8) {
      if (c < size) record[c + row] = sums[c / 4 + h];
    }
    if (row == 0) {
      record[size] = maxima[h];
      record[size + 1] = total;
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < heads * size; i += blockDim.x) {
    merge_warps<bf16, kWarps>(k, sequence, first_head + i / size, splits,
                              reinterpret_cast<float*>(decode_memory) + i / size * (size + 2),
                              Ring::kBytes / 4, i % size);
  }
  if (splits == 1 || !is_last_block(k.tickets + blockIdx.x, splits)) return;
  for (int i = warp * kWarp; i < heads * D; i += blockDim.x)
    merge_splits<bf16>(k, sequence, first_head + i / D, splits, i % D + lane);
}

}  // namespace

bool try_grouped_decode(Gpu& gpu, Decode k) {
  bool fits = true;
  with_size<64, kWidestHead>(k, [&](auto size) {
    constexpr int kBytes = kWarps * WarpRing<size>::kBytes;
    fits = kBytes < gpu.shared_bytes;
    if (!fits) return;
    const int units = k.batch * k.keys.count * ceil_div(k.gqa_ratio, kHeads);
    const int splits = k.splits(gpu, units, kLeastTiles * kKeyTile);
    const Scratch<float> partial(gpu,
                                 int64_t{k.batch} * k.queries.count * splits * (k.keys.size + 2));
    k.partial = partial.data();
    k.tickets = gpu.tickets;
    launch_kernel(gpu, grouped_decode<size>, {dim3(units, splits), kWarps * kWarp, kBytes}, k);
  });
  return fits;
}

}  // namespace backspool::gpu
