// Applies QK-norm and rotary positions (RoPE) in one pass, which also fills the cache, and picks
// the attention kernel for the shape.
#include <bit>

#include "framework/backends/gpu/attention.cuh"
#include "framework/backends/gpu/vendor.h"

namespace backspool::gpu {
namespace {

constexpr int kLongest = 1 << 29;

Heads heads_in(In rows, int64_t length, int64_t width, int64_t first, int64_t count, int64_t size) {
  char* data = const_cast<char*>(rows.as<char>()) + first * size * size_of(rows.dtype);
  return {.array = {data, rows.dtype},
          .batch_stride = length * width,
          .head_stride = size,
          .row_stride = width,
          .count = int(count),
          .rows = int(length),
          .size = int(size)};
}

QueriesKeysValues split(In qkv, int64_t length, const AttentionShape& s) {
  const auto part = [&](int64_t first, int64_t count) {
    return heads_in(qkv, length, s.qkv_width(), first, count, s.head_size);
  };
  return {part(0, s.heads), part(s.heads, s.kv_heads), part(s.heads + s.kv_heads, s.kv_heads)};
}

Heads heads_of_output(In out, int64_t length, const AttentionShape& s) {
  return heads_in(out, length, s.query_width(), 0, s.heads, s.head_size);
}

Heads heads_of_cache(Out cache, int64_t capacity, const AttentionShape& s) {
  const int64_t each = capacity * s.head_size;
  return {.array = cache,
          .batch_stride = s.kv_heads * each,
          .head_stride = each,
          .row_stride = s.head_size,
          .count = int(s.kv_heads),
          .rows = int(capacity),
          .size = int(s.head_size)};
}

template <class Kernel>
AttentionProblem problem_of(const Kernel& k) {
  check_limit(k.length, kLongest, "a sequence's length");
  check_limit(k.batch * k.shape.heads * ceil_div(k.length, 32), INT32_MAX, "attention's tiles");
  const bool is_windowed = k.shape.window > 0 && k.shape.window < kLongest;
  AttentionProblem p{split(k.qkv, k.length, k.shape)};
  p.out = heads_of_output(k.out, k.length, k.shape);
  p.log_sum_exp = const_cast<float*>(k.log_sum_exp);
  p.batch = k.batch;
  p.length = k.length;
  p.window = is_windowed ? k.shape.window : kLongest;
  p.dropout = k.dropout;
  p.packing = k.packing;
  p.gqa_ratio = k.shape.group();
  p.scale = 1 / std::sqrt(static_cast<float>(k.shape.head_size));
  return p;
}

/// Moves `heads` heads of each token from `from` to `to`, normalising and rotating queries and keys
/// on the way.
struct Rope {
  QueriesKeysValues from, to;
  const float* frequencies;
  kernel::HeadNorm norm;
  const int32_t* start;
  kernel::Packing packing;
  float direction;
  int batch, heads;
  int rows;  ///< The tokens, and with a cache, the rows after them whose values may need clearing.
};

/// `lanes` neighbours share a head. Each takes N elements at a time from each of its halves.
template <class T, int N>
__global__ void rope(Rope k, int lanes) {
  using P = Pack<T, N>;
  pdl_wait();
  const int size = k.from.keys.size, half = (size + 1) / 2, length = k.from.keys.rows;
  const unsigned item = blockIdx.y * blockDim.x + threadIdx.x;
  const int sequence = blockIdx.x / k.rows, token = blockIdx.x % k.rows;
  const int begin = item % lanes * N, first = k.start != nullptr ? *k.start : 0;
  const int queries = k.from.queries.count, keys = k.from.keys.count, index = item / lanes;
  const bool is_query = index < queries, is_value = index >= queries + keys;
  const int head = index - (is_query ? 0 : queries) - (is_value ? keys : 0);
  const Heads from = is_query ? k.from.queries : is_value ? k.from.values : k.from.keys;
  const Heads to = is_query ? k.to.queries : is_value ? k.to.values : k.to.keys;
  const int row = is_query ? token : first + token;
  const int position = k.packing ? k.packing.positions[blockIdx.x] : first + token;
  const auto read = [&](int column) {
    const bool is_held = index < k.heads && token < length && column < size;
    return is_held ? P::at(from.row<T>(sequence, head, token), column) : P{};
  };

  float scale = 0;
  if (k.norm) {
    for (int column = begin; column < half; column += lanes * N) {
      const P low = read(column), high = read(column + half);
#pragma unroll
      for (int i = 0; i < N; ++i) scale += low[i] * low[i] + high[i] * high[i];
    }
    scale = rsqrtf(warp_reduce(scale, Add(), lanes) / size + k.norm.eps);
  }
  const bool clears = is_value && row < to.rows && row < round_up(first + length, kKeyTile);
  if (index >= k.heads || (token >= length && !clears)) return;
  for (int column = begin; column < half; column += lanes * N) {
    const bool has_pair = column + half < size;
    P low = read(column), high = read(column + half);
    if (k.norm.inputs) {
      T* kept = k.norm.inputs.as<T>() + (int64_t{blockIdx.x} * k.heads + index) * size;
      low.put(kept, column);
      if (has_pair) high.put(kept, column + half);
    }
    if (!is_value) {
      float x[N], y[N];
#pragma unroll
      for (int i = 0; i < N; ++i) x[i] = low[i], y[i] = high[i];
      if (k.norm) {
        const void* gain = is_query ? k.norm.query_gain.data : k.norm.key_gain.data;
        low = P::at(gain, column), high = has_pair ? P::at(gain, column + half) : P{};
#pragma unroll
        for (int i = 0; i < N; ++i) x[i] *= scale * low[i], y[i] *= scale * high[i];
      }
      if (k.frequencies != nullptr) {
#pragma unroll
        for (int i = 0; i < N; ++i)
          rotate(x[i], y[i], k.direction * position * k.frequencies[column + i]);
      }
      low = P::of(x), high = P::of(y);
    }
    low.put(to.row<T>(sequence, head, row), column);
    if (has_pair) high.put(to.row<T>(sequence, head, row), column + half);
  }
}

void launch_rope(Gpu& gpu, const Rope& k) {
  const Heads& keys = k.to.keys;
  const bool is_packable =
      keys.size % 16 == 0 &&
      is_aligned(k.from.queries.array.data, keys.array.data, k.to.values.array.data,
                 k.norm.query_gain.data, k.norm.key_gain.data, k.norm.inputs.data);
  with_packs(keys.array.dtype, is_packable, [&]<class T>(T, auto n) {
    const int lanes = std::min<int>(std::bit_ceil(unsigned((keys.size + 1) / 2 / n)), kWarp);
    const int64_t items = int64_t{k.heads} * lanes;
    const int64_t threads = std::min<int64_t>(round_up(items, kWarp), 256);
    launch_kernel(gpu, rope<T, n>,
                  {dim3(k.batch * k.rows, ceil_div(items, threads)), dim3(threads)}, k, lanes);
  });
}

void rotate_in_place(Gpu& gpu, const QueriesKeysValues& qkv, const AttentionProblem& p,
                     const float* frequencies, float direction, const kernel::HeadNorm& norm = {}) {
  if (frequencies == nullptr && !norm) return;
  launch_rope(gpu, {.from = qkv,
                    .to = qkv,
                    .frequencies = frequencies,
                    .norm = norm,
                    .packing = p.packing,
                    .direction = direction,
                    .batch = p.batch,
                    .heads = qkv.queries.count + qkv.keys.count,
                    .rows = qkv.keys.rows});
}

}  // namespace

void run(Gpu& gpu, const kernel::Attention& k) {
  if (k.batch * k.length == 0) return;
  AttentionProblem p = problem_of(k);
  if (k.key_cache) {
    check_limit(k.capacity, kLongest, "a cache's length");
    const QueriesKeysValues fresh = p;
    p.keys = heads_of_cache(k.key_cache, k.capacity, k.shape);
    p.values = heads_of_cache(k.value_cache, k.capacity, k.shape);
    p.start = k.start;
    if (k.length == 1 && is_packable(p) && p.keys.size <= 256 && k.log_sum_exp == nullptr) {
      return decode_attention(gpu, p, fresh, k.frequencies, k.norm);
    }
    launch_rope(gpu, {.from = fresh,
                      .to = p,
                      .frequencies = k.frequencies,
                      .norm = k.norm,
                      .start = k.start,
                      .direction = 1,
                      .batch = p.batch,
                      .heads = p.queries.count + 2 * p.keys.count,
                      .rows = p.length + kKeyTile - 1});
  } else {
    rotate_in_place(gpu, p, p, k.frequencies, 1, k.norm);
  }
  if (!gpu.vendor->attention(gpu, p)) portable_attention(gpu, p);
}

void run(Gpu& gpu, const kernel::AttentionBackward& k) {
  if (k.batch * k.length == 0) return;
  const AttentionProblem p = problem_of(k);
  AttentionGradients d{split(k.dqkv, k.length, k.shape), heads_of_output(k.dout, k.length, k.shape),
                       k.frequencies, k.dbias};
  if (!gpu.vendor->attention_backward(gpu, p, d)) portable_attention_backward(gpu, p, d);
  rotate_in_place(gpu, d, p, d.frequencies, -1);
  if (d.bias) run(gpu, k.bias_gradient());
}

}  // namespace backspool::gpu
