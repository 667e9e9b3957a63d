// Decoding in plain arithmetic: see attention_decode.cuh. A block has one query head. A few
// neighbouring threads share a position, with 8 elements each, and keep several positions in
// flight.
#include <bit>

#include "framework/backends/gpu/attention_decode.cuh"

namespace backspool::gpu {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;

template <class T>
constexpr int kAhead = 8 / sizeof(T);

template <class T>
__global__ void __launch_bounds__(kThreads, 3) decode(const __grid_constant__ Decode k, int lanes) {
  using P = Pack<T, 8>;
  __shared__ __align__(16) T token[3][kWidestDecoded];
  __shared__ float of_warp[kWarps][kWidestDecoded + 2];
  const int sequence = blockIdx.x / k.queries.count, head = blockIdx.x % k.queries.count;
  const int size = k.keys.size, column = threadIdx.x % lanes * 8, together = kThreads / lanes;
  const int chunk = together * kAhead<T>, warp = threadIdx.x / kWarp;
  pdl_launch_dependents();
  prefetch_constants<T>(k);
  const CachedHead cached(k, sequence, head / k.gqa_ratio);
  const int position = cached.position, oldest = k.first_key(position);
  const int splits = min(gridDim.y, (position - oldest) / chunk + 1);
  if (blockIdx.y >= splits) return;

  float row_max = kLowestScore, row_sum = 0, sums[8] = {};
  const int begin = oldest + blockIdx.y * chunk;
  for (int first = begin; first <= position; first += splits * chunk) {
    const auto index = [&](int a) { return first + a * together + int(threadIdx.x) / lanes; };
    int64_t at[kAhead<T>];
    P key[kAhead<T>], value[kAhead<T>];
#pragma unroll
    for (int a = 0; a < kAhead<T>; ++a)
      at[a] = cached.offset(k.keys, cached.page_of(k.keys, index(a)), index(a)) + column;
#pragma unroll
    for (int a = 0; a < kAhead<T>; ++a) {
      const bool is_held = index(a) < position && column < size;
      key[a] = is_held ? P::at(k.keys.array.data, at[a]) : P{};
      value[a] = is_held ? P::at(k.values.array.data, at[a]) : P{};
    }
    if (first == begin) {
      pdl_wait();
      const bool appends = warp > 0 && blockIdx.y == 0 && head % k.gqa_ratio == 0;
      if (warp < 3)
        take_head<kWidestDecoded>(k, Part(warp), sequence, head, cached, token[warp], appends);
      __syncthreads();
    }
    const P query = column < size ? P::at(token[0], column) : P{};
    float scores[kAhead<T>] = {};
#pragma unroll
    for (int a = 0; a < kAhead<T>; ++a) {
      // Another block may still be appending the new token, so it comes from shared memory.
      if (index(a) == position && column < size) {
        key[a] = P::at(token[1], column);
        value[a] = P::at(token[2], column);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) scores[a] += query[i] * key[a][i];
    }
    for (int step = 1; step < lanes; step *= 2) {
#pragma unroll
      for (float& score : scores) score += shuffle_xor(score, step);
    }
    float new_max = row_max;
#pragma unroll
    for (int a = 0; a < kAhead<T>; ++a) {
      scores[a] = index(a) <= position ? scores[a] * (k.scale * kLog2e) : -INFINITY;
      new_max = fmaxf(new_max, scores[a]);
    }
    new_max = warp_reduce(new_max, Max());
    const float rescale = fast_exp2(row_max - new_max);
    row_max = new_max;
    row_sum *= rescale;
    for (float& sum : sums) sum *= rescale;
#pragma unroll
    for (int a = 0; a < kAhead<T>; ++a) {
      const float weight = fast_exp2(scores[a] - row_max);
      row_sum += weight;
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += weight * value[a][i];
    }
  }

  // The same merge, three times: a warp's positions, the block's warps, and the head's blocks.
  for (int step = lanes; step < kWarp; step *= 2) {
    row_sum += shuffle_xor(row_sum, step);
    for (float& sum : sums) sum += shuffle_xor(sum, step);
  }
  float* mine = of_warp[warp];
  if (threadIdx.x % kWarp == 0) {
    mine[size] = row_max;
    mine[size + 1] = row_sum;
  }
  for (int i = 0; i < 8 && threadIdx.x % kWarp < lanes && column < size; ++i)
    mine[column + i] = sums[i];
  __syncthreads();
  if (threadIdx.x < size)
    merge_warps<T, kWarps>(k, sequence, head, splits, of_warp[0], kWidestDecoded + 2, threadIdx.x);
  if (splits > 1 && is_last_block(k.tickets + blockIdx.x, splits))
    merge_splits<T>(k, sequence, head, splits, threadIdx.x);
}

}  // namespace

void portable_decode_attention(Gpu& gpu, Decode k) {
  with_type(k.out.array.dtype, [&]<class T>(T) {
    const int lanes = std::bit_ceil(unsigned(k.keys.size / 8)), heads = k.batch * k.queries.count;
    const int splits = k.splits(gpu, heads, kThreads / lanes * kAhead<T>);
    const Scratch<float> partial(gpu, int64_t{heads} * splits * (k.keys.size + 2));
    k.partial = partial.data();
    k.tickets = gpu.tickets;
    launch_kernel(gpu, decode<T>, {dim3(heads, splits), kThreads}, k, lanes);
  });
}

}  // namespace backspool::gpu
