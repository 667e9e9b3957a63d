// What the attention kernels share: where a head's rows lie, who sees whom, and rotary positions.
#pragma once

#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {

/// A [batch, heads, rows, head_size] view of a projection, or of a cache with its pages as the
/// batch.
struct Heads {
  Out array;
  int64_t batch_stride, head_stride, row_stride;
  int count, rows, size;

  template <class T>
  BACKSPOOL_DEVICE T* row(int sequence, int head, int index) const {
    return array.as<T>() + sequence * batch_stride + head * head_stride + index * row_stride;
  }
  /// A pass with a cache has one row. This is one sequence's part of it, whatever that one's
  /// number.
  BACKSPOOL_DEVICE Heads part(const kernel::Sequences::Entry& entry, int element_bytes) const {
    Heads own = *this;
    own.array.data = array.as<char>() + entry.first * row_stride * element_bytes;
    own.batch_stride = 0;
    own.rows = entry.length;
    return own;
  }
  /// The part of each bfloat16 head from `column` on.
  Heads from_column(int column) const {
    Heads rest = *this;
    rest.array.data = array.as<bf16>() + column;
    rest.size -= column;
    return rest;
  }
};

struct QueriesKeysValues {
  Heads queries, keys, values;
};

/// The keys that a query sees, or the queries that see a key. It is never empty.
struct Interval {
  int first, last;

  BACKSPOOL_DEVICE bool contains(int i) const {
    return static_cast<unsigned>(i - first) <= static_cast<unsigned>(last - first);
  }
};

/// One call of attention, forward or backward, after rotation.
struct AttentionProblem : QueriesKeysValues {
  Heads out;
  float* log_sum_exp;
  /// With a cache, the batch is those of them from `first_sequence` on, and `length` the longest's.
  kernel::Sequences sequences;
  int first_sequence, pages;
  int batch, length;
  int window;  ///< At least 1.
  Dropout dropout;
  int gqa_ratio;  ///< Query heads for each key head (grouped-query attention).
  float scale;    ///< Of the scores.
  kernel::Packing packing;
  In sinks;  ///< Only forward has them.

  BACKSPOOL_DEVICE const kernel::Sequences::Entry& entry(int sequence) const {
    return sequences.table[first_sequence + sequence];
  }
  BACKSPOOL_DEVICE int first_key(int query) const { return max(0, query - window + 1); }
  /// Both ends of these two only rise with the row, which may lie past the last token.
  BACKSPOOL_DEVICE Interval keys_of(int sequence, int query) const {
    const int held = min(query, length - 1);
    const int first = packing ? held - packing.positions[int64_t{sequence} * length + held] : 0;
    return {max(first, query - window + 1), query};
  }
  BACKSPOOL_DEVICE Interval queries_of(int sequence, int key) const {
    const int held = min(key, length - 1);
    const int last =
        packing ? held + packing.following[int64_t{sequence} * length + held] : length - 1;
    return {key, max(key, min(last, key + window - 1))};
  }
  BACKSPOOL_DEVICE int position_of(int sequence, int token) const {
    return packing ? packing.positions[int64_t{sequence} * length + min(token, length - 1)] : token;
  }
  /// The index of a query in `log_sum_exp`.
  BACKSPOOL_DEVICE int64_t statistic(int sequence, int head, int query) const {
    return (int64_t{sequence} * queries.count + head) * length + query;
  }
};

struct AttentionGradients : QueriesKeysValues {
  Heads out;
  // What follows the gradients: undoing RoPE, and summing their columns. A kernel that does
  // either on its way clears it.
  const float* frequencies;
  Target bias;
};

/// Stands in for minus infinity as a running maximum, which may be subtracted from itself.
constexpr float kLowestScore = -1e30F;
/// Kernels of many queries read a cache's values up to the next multiple of this, so those are
/// cleared first.
constexpr int kKeyTile = 64;

/// The last of `count` sequences whose `first` item, which rises with them, is at most `item`.
template <class First>
BACKSPOOL_DEVICE int last_at_most(int item, int count, First first) {
  int low = 0;
  for (int high = count - 1; low < high;) {
    const int middle = (low + high + 1) / 2;
    first(middle) <= item ? low = middle : high = middle - 1;
  }
  return low;
}

/// Turns (x, y) by an angle. Whole turns come off in two parts, which keeps far positions exact.
BACKSPOOL_DEVICE void rotate(float& x, float& y, float angle) {
  constexpr float kRounder = 3 << 22;  // Adding it leaves no fraction, sooner than rintf would.
  const float turns = fmaf(angle, 0.15915494F, kRounder) - kRounder;
  float sine, cosine;
  __sincosf(fmaf(turns, 1.7484555e-7F, fmaf(turns, -6.2831855F, angle)), &sine, &cosine);
  const float turned = x * cosine - y * sine;
  y = y * cosine + x * sine;
  x = turned;
}

inline bool is_packable(const AttentionProblem& p) {
  return p.keys.size % 8 == 0 &&
         is_aligned(p.queries.array.data, p.keys.array.data, p.values.array.data, p.out.array.data);
}

/// Calls `body` with the padded head size, a power of two from kLeast to kMost, as a constant.
template <int kLeast, int kMost, class Body>
void with_size(const AttentionProblem& p, Body body) {
  if constexpr (kLeast < kMost) {
    if (p.keys.size > kLeast) return with_size<2 * kLeast, kMost>(p, body);
  }
  body(Constant<kLeast>());
}

/// For any type and head size.
void portable_attention(Gpu& gpu, const AttentionProblem& p);
void portable_attention_backward(Gpu& gpu, const AttentionProblem& p, const AttentionGradients& d);

}  // namespace backspool::gpu
