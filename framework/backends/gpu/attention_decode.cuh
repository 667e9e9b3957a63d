// Attention for one new token of each sequence: out = softmax(scale q K^T) V, over the KV cache. A
// query uses each cached element once, so the time goes into waiting for memory, and with few
// sequences a block for each head would leave most of the GPU idle.
//
// So both kernels are split-KV, or flash decoding. A head's positions are dealt out to several
// blocks. Each runs an online softmax (see cuda/flash_forward.cu) over its own, with many loads in
// flight, and leaves its maximum m, its sum l and its unnormalised output o. The last to finish
// merges them:
//
//   w = exp(m - the largest m)      out = sum(w o) / sum(w l)
//
// QK-norm, RoPE and the cache's append happen there too, so a layer's attention is one launch. The
// grid is sized for a full context, because a graph replays it at every position; spare blocks
// leave at once. The first loads start while the projection before them still runs.
#pragma once

#include "framework/backends/gpu/attention.cuh"

namespace backspool::gpu {

constexpr int kWidestDecoded = 256;  ///< The head size, in the portable kernel.
constexpr int kMostSplits = kWarp;

/// Sequence s has token s. Heads are a multiple of 8 wide.
struct Decode : AttentionProblem {
  QueriesKeysValues fresh;  ///< The projection.
  const float* frequencies;
  kernel::HeadNorm norm;
  float* partial;  ///< [sequences, heads, gridDim.y, head_size + 2]: o, m and l.
  unsigned* tickets;

  /// How many blocks share each of `units` heads or groups, whose blocks take `chunk` positions.
  int splits(const Gpu& gpu, int units, int chunk) const {
    const int64_t chunks = ceil_div(std::min<int64_t>(sequences.context, window), chunk);
    return std::min<int64_t>(chunks, std::clamp(4 * gpu.multiprocessors / units, 1, kMostSplits));
  }
  BACKSPOOL_DEVICE float* record(int sequence, int head, int split) const {
    return partial +
           ((int64_t{sequence} * queries.count + head) * gridDim.y + split) * (keys.size + 2);
  }
};

/// One key head of one sequence, in the cache. It may be used before `pdl_wait`.
struct CachedHead {
  const int32_t* pages;
  int head, position;

  BACKSPOOL_DEVICE CachedHead(const Decode& k, int sequence, int kv_head)
      : pages(k.sequences.pages_of({.pages_at = load_from_l2(&k.entry(sequence).pages_at)})),
        head(kv_head),
        position(load_from_l2(&k.entry(sequence).position)) {}

  /// This is a trip to the L2 cache, so callers ask well before they need the answer.
  BACKSPOOL_DEVICE int page_of(const Heads& keys, int index) const {
    return load_from_l2(pages + unsigned(min(index, position)) / keys.rows);
  }
  /// Where a position's row lies among the keys, and among the values.
  BACKSPOOL_DEVICE int64_t offset(const Heads& keys, int page, unsigned index) const {
    return page * keys.batch_stride + head * keys.head_stride + index % keys.rows * keys.size;
  }
};

enum class Part { query, key, value };

/// One warp normalises and rotates one head of the new token, into shared memory and, if `append`,
/// into the cache.
template <int kWidest, class T>
BACKSPOOL_DEVICE void take_head(const Decode& k, Part part, int sequence, int query_head,
                                const CachedHead& cached, T* shared, bool append) {
  constexpr int kEach = kWidest / 2 / kWarp;
  const int half = k.keys.size / 2, lane = threadIdx.x % kWarp;
  const T* from = part == Part::query ? k.fresh.queries.row<T>(0, query_head, sequence)
                  : part == Part::key ? k.fresh.keys.row<T>(0, cached.head, sequence)
                                      : k.fresh.values.row<T>(0, cached.head, sequence);
  const int page = append ? cached.page_of(k.keys, cached.position) : 0;
  const T* gain = (part == Part::query ? k.norm.query_gain : k.norm.key_gain).template as<T>();
  const bool has_gain = k.norm && part != Part::value, is_normed = has_gain || k.norm.has_values;
  const bool is_rotated = k.frequencies != nullptr && part != Part::value;
  // All the loads are in flight before the first is used.
  T halves[kEach][2], gains[kEach][2] = {};
  float frequencies[kEach] = {};
#pragma unroll
  for (int n = 0; n < kEach; ++n) {
    const int i = min(lane + n * kWarp, half - 1);
    for (int h = 0; h < 2; ++h) {
      halves[n][h] = from[i + h * half];
      if (has_gain) gains[n][h] = gain[i + h * half];
    }
    if (is_rotated) frequencies[n] = k.frequencies[i];
  }
  float x[kEach], y[kEach], squares = 0;
#pragma unroll
  for (int n = 0, i = lane; n < kEach; ++n, i += kWarp) {
    x[n] = halves[n][0];
    y[n] = halves[n][1];
    if (i < half) squares += x[n] * x[n] + y[n] * y[n];
    if (has_gain) {
      x[n] *= float(gains[n][0]) + k.norm.gain_offset;
      y[n] *= float(gains[n][1]) + k.norm.gain_offset;
    }
  }
  T* to = (part == Part::key ? k.keys : k.values).array.template as<T>();
  if (append) to += cached.offset(k.keys, page, cached.position);
  const float scale = is_normed ? rsqrtf(warp_reduce(squares) / k.keys.size + k.norm.eps) : 1;
#pragma unroll
  for (int n = 0, i = lane; n < kEach; ++n, i += kWarp) {
    if (i >= half) continue;
    x[n] *= scale;
    y[n] *= scale;
    if (is_rotated) rotate(x[n], y[n], cached.position * frequencies[n]);
    shared[i] = T(x[n]);
    shared[i + half] = T(y[n]);
    if (append) {
      to[i] = T(x[n]);
      to[i + half] = T(y[n]);
    }
  }
}

/// Starts fetching what `take_head` needs besides the token.
template <class T>
BACKSPOOL_DEVICE void prefetch_constants(const Decode& k) {
  if (k.frequencies != nullptr && threadIdx.x < k.keys.size / 2)
    prefetch_to_l2(k.frequencies + threadIdx.x);
  if (k.norm && threadIdx.x < k.keys.size) {
    prefetch_to_l2(k.norm.query_gain.as<T>() + threadIdx.x);
    prefetch_to_l2(k.norm.key_gain.as<T>() + threadIdx.x);
  }
}

/// Merges the records of a block's warps, which are `stride` apart and end in m and l, for one
/// column. With one split that is the result, and otherwise the block's own record.
template <class T, int kWarps>
BACKSPOOL_DEVICE void merge_warps(const Decode& k, int sequence, int head, int splits,
                                  const float* records, int stride, int column) {
  const int size = k.keys.size;
  const bool has_sink = k.sinks && blockIdx.y == 0;
  const float sink = has_sink ? float(k.sinks.as<T>()[head]) * kLog2e : kLowestScore;
  float row_max = sink, sum = 0;
  for (int w = 0; w < kWarps; ++w) row_max = fmaxf(row_max, records[w * stride + size]);
  float row_sum = has_sink ? fast_exp2(sink - row_max) : 0;
  for (int w = 0; w < kWarps; ++w) {
    const float share = fast_exp2(records[w * stride + size] - row_max);
    row_sum += share * records[w * stride + size + 1];
    sum += share * records[w * stride + column];
  }
  if (splits == 1) {
    k.out.row<T>(0, head, sequence)[column] = T(sum / row_sum);
    return;
  }
  float* record = k.record(sequence, head, blockIdx.y);
  record[column] = sum;
  if (column == 0) {
    record[size] = row_max;
    record[size + 1] = row_sum;
  }
}

/// One warp merges a head's splits, for a column in each lane.
template <class T>
BACKSPOOL_DEVICE void merge_splits(const Decode& k, int sequence, int head, int splits,
                                   int column) {
  const int size = k.keys.size, lane = threadIdx.x % kWarp;
  const float* records = k.record(sequence, head, 0);
  const float* mine = records + lane * (size + 2);
  const float row_max = lane < splits ? load_from_l2(mine + size) : kLowestScore;
  const float row_sum = lane < splits ? load_from_l2(mine + size + 1) : 0;
  float share = fast_exp2(row_max - warp_reduce(row_max, Max()));
  share /= warp_reduce(share * row_sum);
  float sum = 0;
#pragma unroll 8
  for (int s = 0; s < splits; ++s)
    sum +=
        shuffle(share, s) * (column < size ? load_from_l2(records + s * (size + 2) + column) : 0);
  if (column < size) k.out.row<T>(0, head, sequence)[column] = T(sum);
}

/// For any type.
void portable_decode_attention(Gpu& gpu, Decode k);

}  // namespace backspool::gpu
