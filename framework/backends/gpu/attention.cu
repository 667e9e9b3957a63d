// Applies QK-norm and rotary positions (RoPE) in one pass, which also fills the cache, and picks
// the attention kernel for the shape.
#include <bit>

#include "framework/backends/gpu/attention_decode.cuh"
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

Heads heads_of_cache(Out cache, const kernel::Attention& k) {
  const AttentionShape& s = k.shape;
  return {.array = cache,
          .batch_stride = k.page_stride(),
          .head_stride = k.page_size * s.head_size,
          .row_stride = s.head_size,
          .count = int(s.kv_heads),
          .rows = int(k.page_size),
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
  p.scale = k.shape.score_scale();
  return p;
}

/// Moves `heads` heads of each token from `from` to `to`, normalising them and rotating queries and
/// keys on the way.
struct Rope {
  QueriesKeysValues from, to;
  const float* frequencies;
  kernel::HeadNorm norm;
  kernel::Sequences cached;  ///< If present, keys and values go to these sequences' pages.
  kernel::Packing packing;
  float direction;
  int first_sequence, batch, heads;
  int tokens;
};

/// Where a block's token comes from, and where its key and value go.
struct Move {
  int sequence, token, position, to_sequence, to_row;
  bool is_token = true;  ///< Or else it is a row after a sequence's end, whose values are cleared.
  bool exists = true;
};

/// With a cache, a sequence has a block for each token, and one for each row that may follow it in
/// its last tile.
BACKSPOOL_DEVICE Move move_of_block(const Rope& k) {
  const int block = blockIdx.x, page_size = k.to.keys.rows;
  if (!k.cached) {
    const int sequence = block / k.from.keys.rows, token = block % k.from.keys.rows;
    return {sequence, token, k.packing ? k.packing.positions[block] : token, sequence, token};
  }
  const kernel::Sequences::Entry* entries = k.cached.table + k.first_sequence;
  const auto first_block = [&](int s) {
    return entries[s].first - k.first_sequence + s * (kKeyTile - 1);
  };
  const int sequence = last_at_most(block, k.batch, first_block);
  const kernel::Sequences::Entry entry = entries[sequence];
  const int index = block - first_block(sequence), position = entry.position + index;
  const int last = entry.position + entry.length - 1, held = min(position, last);
  const bool exists = position / kKeyTile == held / kKeyTile;
  return {0,
          entry.first + index,
          position,
          k.cached.pages_of(entry)[held / page_size],
          position % page_size,
          position <= last,
          exists};
}

/// `lanes` neighbours share a head. Each takes N elements at a time from each of its halves.
template <class T, int N>
__global__ void rope(Rope k, int lanes) {
  using P = Pack<T, N>;
  pdl_wait();
  const int size = k.from.keys.size, half = (size + 1) / 2;
  const unsigned item = blockIdx.y * blockDim.x + threadIdx.x;
  const Move move = move_of_block(k);
  if (!move.exists) return;
  const int begin = item % lanes * N;
  const int queries = k.from.queries.count, keys = k.from.keys.count, index = item / lanes;
  const bool is_query = index < queries, is_value = index >= queries + keys;
  const int head = index - (is_query ? 0 : queries) - (is_value ? keys : 0);
  const Heads from = is_query ? k.from.queries : is_value ? k.from.values : k.from.keys;
  const Heads to = is_query ? k.to.queries : is_value ? k.to.values : k.to.keys;
  T* written = is_query ? to.row<T>(move.sequence, head, move.token)
                        : to.row<T>(move.to_sequence, head, move.to_row);
  const auto read = [&](int column) {
    const bool is_held = index < k.heads && move.is_token && column < size;
    return is_held ? P::at(from.row<T>(move.sequence, head, move.token), column) : P{};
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
  if (index >= k.heads || !(move.is_token || is_value)) return;
  for (int column = begin; column < half; column += lanes * N) {
    const bool has_pair = column + half < size;
    P low = read(column), high = read(column + half);
    if (k.norm.inputs) {
      T* kept = k.norm.inputs.as<T>() + (int64_t{blockIdx.x} * k.heads + index) * size;
      low.put(kept, column);
      if (has_pair) high.put(kept, column + half);
    }
    if (!is_value || k.norm.has_values) {
      float x[N], y[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        x[i] = low[i];
        y[i] = high[i];
      }
      if (is_value) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          x[i] *= scale;
          y[i] *= scale;
        }
      } else if (k.norm) {
        const void* gain = is_query ? k.norm.query_gain.data : k.norm.key_gain.data;
        low = P::at(gain, column);
        high = has_pair ? P::at(gain, column + half) : P{};
#pragma unroll
        for (int i = 0; i < N; ++i) {
          x[i] *= scale * (low[i] + k.norm.gain_offset);
          y[i] *= scale * (high[i] + k.norm.gain_offset);
        }
      }
      if (k.frequencies != nullptr && !is_value) {
#pragma unroll
        for (int i = 0; i < N; ++i)
          rotate(x[i], y[i], k.direction * move.position * k.frequencies[column + i]);
      }
      low = P::of(x);
      high = P::of(y);
    }
    low.put(written, column);
    if (has_pair) high.put(written, column + half);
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
    const int64_t blocks = k.tokens + (k.cached ? k.batch * (kKeyTile - 1) : 0);
    launch_kernel(gpu, rope<T, n>, {dim3(blocks, ceil_div(items, threads)), dim3(threads)}, k,
                  lanes);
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
                    .heads = qkv.queries.count + qkv.keys.count * (norm.has_values ? 2 : 1),
                    .tokens = p.batch * qkv.keys.rows});
}

/// Sequences with one new token go to the kernels for decoding, and the others to those that
/// training uses. Returns false if there are no others.
bool prepare_cache(Gpu& gpu, const kernel::Attention& k, AttentionProblem& p) {
  check_limit(k.sequences.context, kLongest, "a cache's length");
  const QueriesKeysValues fresh = p;
  p.keys = heads_of_cache(k.key_cache, k);
  p.values = heads_of_cache(k.value_cache, k);
  p.sequences = k.sequences;
  p.pages = k.pages;
  p.length = k.sequences.longest;
  p.batch = is_packable(p) ? k.sequences.singles : 0;
  if (const Decode singles{p, fresh, k.frequencies, k.norm};
      p.batch > 0 && !gpu.vendor->decode_attention(gpu, singles)) {
    if (p.keys.size <= kWidestDecoded) {
      portable_decode_attention(gpu, singles);
    } else {
      p.batch = 0;
    }
  }
  p.first_sequence = p.batch;
  p.batch = k.sequences.count - p.first_sequence;
  if (p.batch == 0) return false;
  launch_rope(gpu, {.from = fresh,
                    .to = p,
                    .frequencies = k.frequencies,
                    .norm = k.norm,
                    .cached = k.sequences,
                    .direction = 1,
                    .first_sequence = p.first_sequence,
                    .batch = p.batch,
                    .heads = p.queries.count + 2 * p.keys.count,
                    .tokens = int(k.length - p.first_sequence)});
  return true;
}

}  // namespace

void run(Gpu& gpu, const kernel::Attention& k) {
  if (k.batch * k.length == 0) return;
  AttentionProblem p = problem_of(k);
  p.sinks = k.sinks;
  if (!k.key_cache) rotate_in_place(gpu, p, p, k.frequencies, 1, k.norm);
  if (k.key_cache && !prepare_cache(gpu, k, p)) return;
  if (!gpu.vendor->attention(gpu, p)) portable_attention(gpu, p);
}

void run(Gpu& gpu, const kernel::AttentionBackward& k) {
  if (k.batch * k.length == 0) return;
  const AttentionProblem p = problem_of(k);
  AttentionGradients d{split(k.dqkv, k.length, k.shape), heads_of_output(k.dout, k.length, k.shape),
                       k.frequencies, k.dbias};
  if (!gpu.vendor->attention_backward(gpu, p, d)) portable_attention_backward(gpu, p, d);
  rotate_in_place(gpu, d, p, d.frequencies, -1);
  if (d.bias) run(gpu, bias_gradient(k));
}

}  // namespace backspool::gpu
