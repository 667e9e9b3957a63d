// Attention for one new token: out = softmax(scale q K^T) V, over the KV cache. A single query uses
// each cached element once, so the time goes into waiting for memory, and a block for each head
// would leave most of the GPU idle.
//
// So this is split-KV, or flash decoding. A head's positions are dealt out to several blocks. Each
// runs an online softmax (see cuda/flash_forward.cu) over its own, with many loads in flight, and
// leaves its maximum m, its sum l and its unnormalised output o. The last to finish merges them:
//
//   w = exp(m - the largest m)      out = sum(w o) / sum(w l)
//
// QK-norm, RoPE and the cache's append happen here too, so a layer's attention is one launch. The
// grid is sized for a full cache, because a graph replays it at every position; spare blocks leave
// at once.
#include <bit>

#include "framework/backends/gpu/attention.cuh"

namespace backspool::gpu {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp, kWidest = 256, kMostSplits = kWarp;

struct Decode : AttentionProblem {
  QueriesKeysValues fresh;
  const float* frequencies;
  kernel::HeadNorm norm;
  int lanes;       ///< How many threads share a position, 8 elements each.
  float* partial;  ///< [heads, splits, head_size + 2]: o, m and l.
  unsigned* tickets;
};

template <class T>
constexpr int kAhead = 8 / sizeof(T);

/// Normalises and rotates the new query and key into shared memory, beside the new value. A warp
/// takes each of the three.
template <class T>
BACKSPOOL_DEVICE void take_token(const Decode& k, int sequence, int head, int position,
                                 T (&token)[3][kWidest]) {
  constexpr int kEach = kWidest / 2 / kWarp;
  const int half = k.keys.size / 2, part = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  if (part < 3) {
    const T* from = part == 0   ? k.fresh.queries.row<T>(sequence, head, 0)
                    : part == 1 ? k.fresh.keys.row<T>(sequence, head / k.gqa_ratio, 0)
                                : k.fresh.values.row<T>(sequence, head / k.gqa_ratio, 0);
    const T* gain = (part == 0 ? k.norm.query_gain : k.norm.key_gain).template as<T>();
    const bool is_normed = k.norm && part < 2;
    float x[kEach] = {}, y[kEach] = {}, squares = 0;
#pragma unroll
    for (int n = 0, i = lane; n < kEach; ++n, i += kWarp) {
      if (i >= half) continue;
      x[n] = from[i], y[n] = from[i + half];
      squares += x[n] * x[n] + y[n] * y[n];
      if (is_normed) x[n] *= float(gain[i]), y[n] *= float(gain[i + half]);
    }
    const float scale = is_normed ? rsqrtf(warp_reduce(squares) / k.keys.size + k.norm.eps) : 1;
#pragma unroll
    for (int n = 0, i = lane; n < kEach; ++n, i += kWarp) {
      if (i >= half) continue;
      x[n] *= scale, y[n] *= scale;
      if (k.frequencies != nullptr && part < 2) rotate(x[n], y[n], position * k.frequencies[i]);
      token[part][i] = T(x[n]), token[part][i + half] = T(y[n]);
      if (part > 0 && blockIdx.y == 0 && head % k.gqa_ratio == 0) {
        T* to = (part == 1 ? k.keys : k.values).row<T>(sequence, head / k.gqa_ratio, position);
        to[i] = T(x[n]), to[i + half] = T(y[n]);
      }
    }
  }
  __syncthreads();
}

template <class T>
BACKSPOOL_DEVICE void merge_splits(const Decode& k, int splits, T* out) {
  const int size = k.keys.size, lane = threadIdx.x % kWarp;
  const float* parts = k.partial + int64_t{blockIdx.x} * gridDim.y * (size + 2);
  const float* mine = parts + lane * (size + 2);
  const float row_max = lane < splits ? load_from_l2(mine + size) : kLowestScore;
  const float row_sum = lane < splits ? load_from_l2(mine + size + 1) : 0;
  float share = fast_exp2(row_max - warp_reduce(row_max, Max()));
  share /= warp_reduce(share * row_sum);
  float sum = 0;
#pragma unroll 8
  for (int s = 0; s < splits; ++s) {
    const float part = threadIdx.x < size ? load_from_l2(parts + s * (size + 2) + threadIdx.x) : 0;
    sum += shuffle(share, s) * part;
  }
  if (threadIdx.x < size) out[threadIdx.x] = T(sum);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4) decode(const __grid_constant__ Decode k) {
  using P = Pack<T, 8>;
  __shared__ __align__(16) T token[3][kWidest];
  __shared__ float of_warp[kWarps][kWidest + 2];
  const int sequence = blockIdx.x / k.queries.count, head = blockIdx.x % k.queries.count;
  const int size = k.keys.size, column = threadIdx.x % k.lanes * 8, together = kThreads / k.lanes;
  const int chunk = together * kAhead<T>;
  const T* keys = k.keys.row<T>(sequence, head / k.gqa_ratio, 0);
  const T* values = k.values.row<T>(sequence, head / k.gqa_ratio, 0);
  pdl_launch_dependents();
  // The position may still be the previous token's, which is good enough for a prefetch.
  const int guess = min(*static_cast<const volatile int32_t*>(k.start), k.keys.rows - 1);
  const int likely = k.first_key(guess) + blockIdx.y * chunk + threadIdx.x % chunk;
  if (likely <= guess && head % k.gqa_ratio == 0)
    prefetch_to_l2((threadIdx.x < chunk ? keys : values) + int64_t{likely} * size);
  if (k.frequencies != nullptr && threadIdx.x < size / 2)
    prefetch_to_l2(k.frequencies + threadIdx.x);
  if (k.norm && threadIdx.x < size) {
    prefetch_to_l2(k.norm.query_gain.as<T>() + threadIdx.x);
    prefetch_to_l2(k.norm.key_gain.as<T>() + threadIdx.x);
  }
  pdl_wait();
  const int position = *k.start, oldest = k.first_key(position);
  const int splits = min(gridDim.y, (position - oldest) / chunk + 1);
  if (blockIdx.y >= splits) return;

  float row_max = kLowestScore, row_sum = 0, sums[8] = {};
  const int begin = oldest + blockIdx.y * chunk;
  for (int first = begin; first <= position; first += splits * chunk) {
    const auto index = [&](int a) { return first + a * together + int(threadIdx.x) / k.lanes; };
    P key[kAhead<T>], value[kAhead<T>];
#pragma unroll
    for (int a = 0; a < kAhead<T>; ++a) {
      const bool is_held = index(a) < position && column < size;
      key[a] = is_held ? P::at(keys, int64_t{index(a)} * size + column) : P{};
      value[a] = is_held ? P::at(values, int64_t{index(a)} * size + column) : P{};
    }
    if (first == begin) take_token(k, sequence, head, position, token);
    const P query = column < size ? P::at(token[0], column) : P{};
    float scores[kAhead<T>] = {};
#pragma unroll
    for (int a = 0; a < kAhead<T>; ++a) {
      // Another block may still be appending the new token, so it comes from shared memory.
      if (index(a) == position && column < size) {
        key[a] = P::at(token[1], column), value[a] = P::at(token[2], column);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) scores[a] += query[i] * key[a][i];
    }
    for (int step = 1; step < k.lanes; step *= 2) {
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
    row_max = new_max, row_sum *= rescale;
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
  for (int step = k.lanes; step < kWarp; step *= 2) {
    row_sum += shuffle_xor(row_sum, step);
    for (float& sum : sums) sum += shuffle_xor(sum, step);
  }
  float* mine = of_warp[threadIdx.x / kWarp];
  if (threadIdx.x % kWarp == 0) mine[kWidest] = row_max, mine[kWidest + 1] = row_sum;
  for (int i = 0; i < 8 && threadIdx.x % kWarp < k.lanes; ++i) mine[column + i] = sums[i];
  __syncthreads();
  for (const auto& warp : of_warp) row_max = fmaxf(row_max, warp[kWidest]);
  float sum = row_sum = 0;
  for (const auto& warp : of_warp) {
    const float share = fast_exp2(warp[kWidest] - row_max);
    row_sum += share * warp[kWidest + 1];
    if (threadIdx.x < size) sum += share * warp[threadIdx.x];
  }
  T* out = k.out.row<T>(sequence, head, 0);
  if (splits == 1) {
    if (threadIdx.x < size) out[threadIdx.x] = T(sum / row_sum);
    return;
  }
  float* part = k.partial + (int64_t{blockIdx.x} * gridDim.y + blockIdx.y) * (size + 2);
  if (threadIdx.x < size) part[threadIdx.x] = sum;
  if (threadIdx.x == 0) part[size] = row_max, part[size + 1] = row_sum;
  if (is_last_block(k.tickets + blockIdx.x, splits)) merge_splits(k, splits, out);
}

}  // namespace

void decode_attention(Gpu& gpu, const AttentionProblem& p, const QueriesKeysValues& fresh,
                      const float* frequencies, const kernel::HeadNorm& norm) {
  with_type(p.out.array.dtype, [&]<class T>(T) {
    const int lanes = std::bit_ceil(unsigned(p.keys.size / 8)), heads = p.batch * p.queries.count;
    const int64_t chunks = ceil_div(std::min(p.keys.rows, p.window), kThreads / lanes * kAhead<T>);
    const int64_t wanted = std::clamp(4 * gpu.multiprocessors / heads, 1, kMostSplits);
    const int64_t splits = std::min(chunks, wanted);
    const Scratch<float> partial(gpu, heads * splits * (p.keys.size + 2));
    launch_kernel(gpu, decode<T>, {dim3(heads, splits), kThreads},
                  Decode{p, fresh, frequencies, norm, lanes, partial.data(), gpu.tickets});
  });
}

}  // namespace backspool::gpu
