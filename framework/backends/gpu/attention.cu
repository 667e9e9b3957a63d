// Rotates queries and keys, fills the cache, and picks the attention kernel for the shape.

#include "framework/backends/gpu/attention.cuh"
#include "framework/backends/gpu/vendor.h"

namespace backspool::gpu {
namespace {

constexpr int kLongest = 1 << 29;

Heads heads_in(In rows, int64_t length, int64_t width, int64_t first, int64_t count, int64_t size) {
  char* data = const_cast<char*>(rows.as<char>()) + first * size * size_of(rows.dtype);
  return {{data, rows.dtype}, length * width, size, width, int(count), int(length), int(size)};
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
  return {cache,         s.kv_heads * each, each, s.head_size, int(s.kv_heads),
          int(capacity), int(s.head_size)};
}

template <class Kernel>
AttentionProblem problem_of(const Kernel& k) {
  check_limit(k.length, kLongest, "a sequence's length");
  check_limit(k.batch * k.shape.heads * ceil_div(k.length, 32), INT32_MAX, "attention's tiles");
  const bool is_windowed = k.shape.window > 0 && k.shape.window < kLongest;
  return {split(k.qkv, k.length, k.shape),
          heads_of_output(k.out, k.length, k.shape),
          const_cast<float*>(k.log_sums),
          nullptr,
          int(k.batch),
          int(k.length),
          is_windowed ? int(k.shape.window) : kLongest,
          k.dropout,
          int(k.shape.group()),
          1 / std::sqrt(static_cast<float>(k.shape.head_size))};
}

/// Moves `heads` heads of each token from `from` to `to`, turning queries and keys on the way.
struct Placement {
  QueriesKeysValues from, to;
  const float* frequencies;
  const int32_t* start;
  float direction;
  int batch, heads;
  int rows;  ///< The tokens, and with a cache, the rows after them whose values may need clearing.
};

/// A thread takes N elements from each half of a head.
template <class T, int N>
__global__ void place_heads(Placement k) {
  using P = Pack<T, N>;
  wait_for_inputs();
  const int size = k.from.keys.size, half = (size + 1) / 2, length = k.from.keys.rows;
  const unsigned across = half / N, item = blockIdx.y * blockDim.x + threadIdx.x;
  const int sequence = blockIdx.x / k.rows, token = blockIdx.x % k.rows;
  const int column = item % across * N, first = k.start != nullptr ? *k.start : 0;
  int head = item / across;
  if (head >= k.heads) return;
  const bool is_query = head < k.from.queries.count;
  if (!is_query) head -= k.from.queries.count;
  const bool is_value = !is_query && head >= k.from.keys.count;
  if (is_value) head -= k.from.keys.count;
  const Heads from = is_query ? k.from.queries : is_value ? k.from.values : k.from.keys;
  const Heads to = is_query ? k.to.queries : is_value ? k.to.values : k.to.keys;
  const int row = is_query ? token : first + token;
  const bool has_pair = column + half < size;

  P low{}, high{};
  if (token < length) {
    low = P::at(from.row<T>(sequence, head, token), column);
    if (has_pair) high = P::at(from.row<T>(sequence, head, token), column + half);
  } else if (!is_value || row >= to.rows || row >= round_up(first + length, kKeyTile)) {
    return;
  }
  if (k.frequencies != nullptr && !is_value) {
    float x[N], y[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      x[i] = low[i], y[i] = high[i];
      rotate(x[i], y[i], k.direction * (first + token) * k.frequencies[column + i]);
    }
    low = P::of(x), high = P::of(y);
  }
  low.put(to.row<T>(sequence, head, row), column);
  if (has_pair) high.put(to.row<T>(sequence, head, row), column + half);
}

void place(Gpu& gpu, const Placement& k) {
  const Heads& keys = k.to.keys;
  const bool is_packable =
      keys.size % 16 == 0 &&
      is_aligned(k.from.queries.array.data, keys.array.data, k.to.values.array.data);
  with_packs(keys.array.dtype, is_packable, [&]<class T>(T, auto n) {
    const int64_t items = int64_t{k.heads} * ((keys.size + 1) / 2 / n);
    const int64_t threads = std::min<int64_t>(round_up(items, kWarp), 256);
    start(gpu, place_heads<T, n>, {dim3(k.batch * k.rows, ceil_div(items, threads)), dim3(threads)},
          k);
  });
}

void rotate_in_place(Gpu& gpu, const QueriesKeysValues& qkv, int batch, const float* frequencies,
                     float direction) {
  if (frequencies == nullptr) return;
  place(gpu, {qkv, qkv, frequencies, nullptr, direction, batch, qkv.queries.count + qkv.keys.count,
              qkv.keys.rows});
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
    if (k.length == 1 && is_packable(p) && p.keys.size <= 256 && k.log_sums == nullptr) {
      return attend_to_cache(gpu, p, fresh, k.frequencies);
    }
    place(gpu, {fresh, p, k.frequencies, k.start, 1, p.batch, p.queries.count + 2 * p.keys.count,
                p.length + kKeyTile - 1});
  } else {
    rotate_in_place(gpu, p, p.batch, k.frequencies, 1);
  }
  if (!gpu.vendor->attend(gpu, p)) attend_generally(gpu, p);
}

void run(Gpu& gpu, const kernel::AttentionBackward& k) {
  if (k.batch * k.length == 0) return;
  const AttentionProblem p = problem_of(k);
  AttentionGradients d{split(k.dqkv, k.length, k.shape), heads_of_output(k.dout, k.length, k.shape),
                       k.frequencies, k.dbias};
  if (!gpu.vendor->differentiate(gpu, p, d)) differentiate_generally(gpu, p, d);
  rotate_in_place(gpu, d, p.batch, d.frequencies, -1);
  if (d.bias) run(gpu, k.bias_gradient());
}

}  // namespace backspool::gpu
