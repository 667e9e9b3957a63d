// Flash attention in plain float32 arithmetic, for any type and head size.
//
// A block owns 32 rows of one head, four for each 32 lanes, and meets the other side 32 rows at a
// time, one for each lane. It produces 128 columns of its result; wider heads take several blocks.
#include "framework/backends/gpu/attention.cuh"

namespace backspool::gpu {
namespace {

constexpr int kTile = 32, kMine = 4, kThreads = kTile / kMine * kTile, kRuns = 4;

/// Up to 32 rows of one head. Those from `end` on read as zeros.
template <class T>
struct Rows {
  const Heads& heads;
  int sequence, head, first, end;

  BACKSPOOL_DEVICE float at(int row, int column) const {
    if (first + row >= end || column >= heads.size) return 0;
    return static_cast<float>(heads.row<T>(sequence, head, first + row)[column]);
  }
};

BACKSPOOL_DEVICE int lane() { return threadIdx.x % kTile; }
BACKSPOOL_DEVICE int my_row(int i) { return threadIdx.x / kTile * kMine + i; }
BACKSPOOL_DEVICE int my_column(int run) { return (blockIdx.y * kRuns + run) * kTile + lane(); }

/// dots[i] = own[my_row(i)] . other[lane]. The whole block calls it.
template <class T>
BACKSPOOL_DEVICE void dot_rows(float (&dots)[kMine], const Rows<T>& own, const Rows<T>& other) {
  __shared__ float left[kTile][kTile], right[kTile][kTile + 1];
  for (float& dot : dots) dot = 0;
  for (int first = 0; first < own.heads.size; first += kTile) {
    __syncthreads();
    for (int i = 0; i < kMine; ++i) {
      left[my_row(i)][lane()] = own.at(my_row(i), first + lane());
      right[my_row(i)][lane()] = other.at(my_row(i), first + lane());
    }
    __syncthreads();
#pragma unroll 8
    for (int c = 0; c < kTile; ++c) {
      for (int i = 0; i < kMine; ++i) dots[i] += left[my_row(i)][c] * right[lane()][c];
    }
  }
}

struct Result {
  float sums[kMine][kRuns] = {};

  /// Adds each row of `other`, times the weight that its lane holds.
  template <class T>
  BACKSPOOL_DEVICE void add(const float (&weights)[kMine], const Rows<T>& other) {
#pragma unroll 2
    for (int row = 0; row < kTile; ++row) {
      float values[kRuns];
      for (int run = 0; run < kRuns; ++run) values[run] = other.at(row, my_column(run));
      for (int i = 0; i < kMine; ++i) {
        const float weight = shuffle(weights[i], row, kTile);
        for (int run = 0; run < kRuns; ++run) sums[i][run] += weight * values[run];
      }
    }
  }
  BACKSPOOL_DEVICE void scale(int i, float factor) {
    for (float& sum : sums[i]) sum *= factor;
  }
  template <class T>
  BACKSPOOL_DEVICE void put(const Heads& to, const Rows<T>& like) const {
    for (int i = 0; i < kMine; ++i) {
      for (int run = 0; run < kRuns; ++run) {
        if (like.first + my_row(i) >= like.end || my_column(run) >= to.size) continue;
        to.row<T>(like.sequence, like.head, like.first + my_row(i))[my_column(run)] =
            T(sums[i][run]);
      }
    }
  }
};

template <class T>
BACKSPOOL_DEVICE Rows<T> rows_of_block(const Heads& heads, int length) {
  const int tiles = ceil_div(length, kTile), head = blockIdx.x / tiles;
  return {heads, head / heads.count, head % heads.count, int(blockIdx.x % tiles * kTile), length};
}

template <class T>
BACKSPOOL_DEVICE Rows<T> same_rows(const Heads& heads, const Rows<T>& like) {
  return {heads, like.sequence, like.head, like.first, like.end};
}

/// What dropout multiplies a weight by.
BACKSPOOL_DEVICE float kept(const AttentionProblem& p, int sequence, int head, int query, int key) {
  if (!p.dropout) return 1;
  const uint32_t index = uint32_t(query) * p.length + key;
  return Dropout::keeps(p.dropout.stream(sequence, head), index, p.dropout.threshold())
             ? p.dropout.scale()
             : 0;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    attention_forward(const __grid_constant__ AttentionProblem p) {
  pdl_wait();
  const Rows<T> block = rows_of_block<T>(p.queries, p.length);
  const auto entry = p.sequences ? p.entry(block.sequence) : kernel::Sequences::Entry{0, p.length};
  if (block.first >= entry.length) return;
  const Heads own = p.sequences ? p.queries.part(entry, sizeof(T)) : p.queries;
  const Rows<T> queries{own, block.sequence, block.head, block.first, entry.length};
  const int top = entry.position + queries.first;
  const int end = top + min(kTile, entry.length - queries.first);
  Result out;
  float row_max[kMine], row_sum[kMine] = {}, weights[kMine];
  for (float& score : row_max) score = kLowestScore;
  const int oldest = p.keys_of(queries.sequence, top).first;
  // In a cache, no tile may cross a page's end.
  for (int first = p.sequences ? oldest / kTile * kTile : oldest; first < end; first += kTile) {
    const int page =
        p.sequences ? p.sequences.pages_of(entry)[first / p.keys.rows] : queries.sequence;
    const int row = first % p.keys.rows;
    const Rows<T> keys{p.keys, page, queries.head / p.gqa_ratio, row, row + end - first};
    dot_rows(weights, queries, keys);
    for (int i = 0; i < kMine; ++i) {
      const bool is_seen = p.keys_of(queries.sequence, top + my_row(i)).contains(first + lane());
      const float score = is_seen ? weights[i] * p.scale : -INFINITY;
      const float new_max = fmaxf(row_max[i], warp_reduce(score, Max(), kTile));
      const float rescale = expf(row_max[i] - new_max), weight = expf(score - new_max);
      row_max[i] = new_max;
      row_sum[i] = row_sum[i] * rescale + weight;
      out.scale(i, rescale);
      weights[i] =
          weight * kept(p, queries.sequence, queries.head, top + my_row(i), first + lane());
    }
    out.add(weights, same_rows(p.values, keys));
  }
  for (int i = 0; i < kMine; ++i) {
    float sum = warp_reduce(row_sum[i], Add(), kTile);
    if (p.sinks) sum += expf(load(p.sinks, queries.head) - row_max[i]);
    const int query = queries.first + my_row(i);
    out.scale(i, 1 / sum);
    if (p.log_sum_exp != nullptr && query < p.length && my_column(0) == 0) {
      p.log_sum_exp[p.statistic(queries.sequence, queries.head, query)] = row_max[i] + logf(sum);
    }
  }
  out.put(p.sequences ? p.out.part(entry, sizeof(T)) : p.out, queries);
}

/// Also leaves each query's dout . out in `deltas`.
template <class T>
__global__ void __launch_bounds__(kThreads)
    attention_dq(const __grid_constant__ AttentionProblem p,
                 const __grid_constant__ AttentionGradients d, float* deltas) {
  pdl_wait();
  const Rows<T> queries = rows_of_block<T>(p.queries, p.length), douts = same_rows(d.out, queries);
  const int end = min(queries.first + kTile, p.length);
  float delta[kMine] = {}, lse[kMine], scores[kMine], dweights[kMine];
  for (int i = 0; i < kMine; ++i) {
    for (int c = lane(); c < p.out.size; c += kTile) {
      delta[i] += douts.at(my_row(i), c) * same_rows(p.out, queries).at(my_row(i), c);
    }
    delta[i] = warp_reduce(delta[i], Add(), kTile);
    const int query = queries.first + my_row(i);
    const int64_t at = p.statistic(queries.sequence, queries.head, query);
    lse[i] = query < end ? p.log_sum_exp[at] : INFINITY;
    if (query < end && my_column(0) == 0) deltas[at] = delta[i];
  }
  Result dqueries;
  for (int first = p.keys_of(queries.sequence, queries.first).first; first < end; first += kTile) {
    const Rows<T> keys{p.keys, queries.sequence, queries.head / p.gqa_ratio, first, end};
    dot_rows(scores, queries, keys);
    dot_rows(dweights, douts, same_rows(p.values, keys));
    for (int i = 0; i < kMine; ++i) {
      const int query = queries.first + my_row(i), key = first + lane();
      const bool is_seen = p.keys_of(queries.sequence, query).contains(key);
      const float weight = is_seen ? expf(scores[i] * p.scale - lse[i]) : 0;
      const float factor = kept(p, queries.sequence, queries.head, query, key);
      scores[i] = weight * (dweights[i] * factor - delta[i]) * p.scale;
    }
    dqueries.add(scores, keys);
  }
  dqueries.put(d.queries, queries);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    attention_dkv(const __grid_constant__ AttentionProblem p,
                  const __grid_constant__ AttentionGradients d, const float* deltas) {
  pdl_wait();
  const Rows<T> keys = rows_of_block<T>(p.keys, p.length);
  const int end = min(p.length, p.queries_of(keys.sequence, keys.first + kTile - 1).last + 1);
  Result dkeys, dvalues;
  float scores[kMine], dweights[kMine];
  for (int head = keys.head * p.gqa_ratio; head < (keys.head + 1) * p.gqa_ratio; ++head) {
    for (int first = keys.first; first < end; first += kTile) {
      const Rows<T> queries{p.queries, keys.sequence, head, first, end};
      dot_rows(scores, keys, queries);
      dot_rows(dweights, same_rows(p.values, keys), same_rows(d.out, queries));
      const int query = first + lane();
      const int64_t at = p.statistic(keys.sequence, head, min(query, end - 1));
      for (int i = 0; i < kMine; ++i) {
        const int key = keys.first + my_row(i);
        const bool counts = query < end && p.queries_of(keys.sequence, key).contains(query);
        const float weight = counts ? expf(scores[i] * p.scale - p.log_sum_exp[at]) : 0;
        const float factor = kept(p, keys.sequence, head, query, key);
        dweights[i] = weight * (dweights[i] * factor - deltas[at]) * p.scale;
        scores[i] = weight * factor;
      }
      dvalues.add(scores, same_rows(d.out, queries));
      dkeys.add(dweights, queries);
    }
  }
  dkeys.put(d.keys, keys);
  dvalues.put(d.values, keys);
}

Grid grid_over(const AttentionProblem& p, const Heads& heads) {
  return {
      dim3(p.batch * heads.count * ceil_div(p.length, kTile), ceil_div(heads.size, kRuns * kTile)),
      kThreads};
}

}  // namespace

void portable_attention(Gpu& gpu, const AttentionProblem& p) {
  with_type(p.out.array.dtype, [&]<class T>(T) {
    launch_kernel(gpu, attention_forward<T>, grid_over(p, p.queries), p);
  });
}

void portable_attention_backward(Gpu& gpu, const AttentionProblem& p, const AttentionGradients& d) {
  const Scratch<float> deltas(gpu, int64_t{p.batch} * p.queries.count * p.length);
  with_type(p.out.array.dtype, [&]<class T>(T) {
    launch_kernel(gpu, attention_dq<T>, grid_over(p, p.queries), p, d, deltas.data());
    launch_kernel(gpu, attention_dkv<T>, grid_over(p, p.keys), p, d, deltas.data());
  });
}

}  // namespace backspool::gpu
