// The contracts of attention, with its rotation, its QK-norm and its cache.
#pragma once

#include <cstdint>

#include "framework/backends/generation_kernels.h"
#include "framework/core/dtype.h"
#include "framework/core/layer_kinds.h"
#include "framework/core/random.h"

namespace backspool::kernel {

/// An RMS norm of each query head and each key head (QK-norm). Absent without gains.
struct HeadNorm {
  In query_gain, key_gain;  ///< [head_size]; on a GPU, at most 512.
  float eps = 0;
  /// [batch, length, width(shape)]: the heads as they came, for backward. Optional.
  Out inputs;
  float gain_offset = 0;    ///< Added to each gain.
  bool has_values = false;  ///< Each value head is normalised too, with no gain.

  BACKSPOOL_PORTABLE int64_t width(const AttentionShape& shape) const {
    return shape.qkv_width() - (has_values ? 0 : shape.kv_width());
  }
  BACKSPOOL_PORTABLE explicit operator bool() const { return query_gain.data != nullptr; }
};

/// Rows that each hold several sequences, end to end. Absent: a row is one sequence.
struct Packing {
  const int32_t* positions = nullptr;  ///< [batch, length]: each token's, in its own sequence.
  const int32_t* following = nullptr;  ///< How many tokens of that sequence come after it.

  BACKSPOOL_PORTABLE explicit operator bool() const { return positions != nullptr; }
};

/// Causal self-attention, with scores scaled as its shape says. Token t is at position t.
/// With `packing` or `sequences` it is at its own position, and sees only its own sequence.
///
/// Each query and key head first goes through `norm`, if there is one. With `frequencies` it is
/// then rotated (RoPE): elements i and i + head_size / 2 turn by the float32 product position *
/// frequencies[i]. Without a cache the results replace the heads in `qkv`, for backward. With one,
/// the new keys and values are appended to it, the queries attend to all that it then holds, and
/// `qkv` is left unspecified. The rest of a sequence's last page may hold anything, before and
/// after.
///
/// The weight of query t on key s is element t * length + s of the head's dropout stream.
struct Attention {
  Out qkv;  ///< [batch, length, qkv_width]
  Out out;  ///< [batch, length, query_width]
  /// [batch, heads, length]: each query's log(sum of exp(score)), for backward. Optional, and
  /// never with a cache.
  float* log_sum_exp = nullptr;
  const float* frequencies = nullptr;  ///< [head_size / 2]. Optional.
  /// [pages, kv_heads, page_size, head_size]. Optional. A page's size is a multiple of 64.
  Out key_cache, value_cache;
  Sequences sequences;  ///< Present exactly when the cache is, and then the batch is one row.
  int64_t batch = 0, length = 0, pages = 0, page_size = 0;
  AttentionShape shape;
  Dropout dropout;       ///< Never with a cache.
  HeadNorm norm;         ///< With a cache, it keeps no inputs.
  Packing packing;       ///< Never with a cache.
  int64_t page_gap = 0;  ///< Elements between a cache's pages, which are left alone.
  In sinks;  ///< [heads]: the score of one more key that each query sees, of value 0. Optional.

  int64_t page_stride() const { return page_size * shape.kv_width() + page_gap; }
};

/// The gradient of attention without a cache, with respect to `qkv` as it was between the norm
/// and the rotation.
struct AttentionBackward {
  In qkv, out;  ///< As forward left them.
  const float* log_sum_exp = nullptr;
  const float* frequencies = nullptr;
  In dout;
  Out dqkv;
  int64_t batch = 0, length = 0;
  AttentionShape shape;
  Dropout dropout;
  Target dbias;  ///< Optional: the column sums of `dqkv`.
  Packing packing;
};

/// dsinks[h] (+)= minus the sum over queries of exp(sinks[h] - log_sum_exp) * (dout . out).
struct SinksBackward {
  In sinks, out, dout;
  const float* log_sum_exp = nullptr;
  Target dsinks;
  int64_t batch = 0, length = 0;
  AttentionShape shape;
};

/// Takes the normalised heads' part of `dqkv` back through their norm, in place.
struct HeadNormBackward {
  HeadNorm norm;                  ///< As forward left it.
  Out dqkv;                       ///< [rows, qkv_width]
  Target dquery_gain, dkey_gain;  ///< Optional.
  int64_t rows = 0;
  AttentionShape shape;
};

}  // namespace backspool::kernel
