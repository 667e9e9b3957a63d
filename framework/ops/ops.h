// Every differentiable op. Each treats its inputs as matrices whose columns are the last axis,
// checks them, and throws an Error that starts with its name.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "framework/core/layer_kinds.h"
#include "framework/core/range.h"
#include "framework/core/tensor.h"

namespace backspool {

// The general set.

/// In these three, `b` has the shape of `a` or of its last axes, and then repeats.
Tensor add(const Tensor& a, const Tensor& b);
Tensor subtract(const Tensor& a, const Tensor& b);
Tensor multiply(const Tensor& a, const Tensor& b);
Tensor scale(const Tensor& x, float factor);
Tensor sigmoid(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor relu(const Tensor& x);
/// gelu_tanh(gates) * values, which have one shape.
Tensor geglu(const Tensor& gates, const Tensor& values);
/// x * sigmoid(gates), which have the shape of `x`, or one column.
Tensor sigmoid_gate(const Tensor& x, const Tensor& gates);
/// Over the last axis.
Tensor softmax(const Tensor& x);
/// Of all elements, as a float32 scalar.
Tensor sum(const Tensor& x);
Tensor mean(const Tensor& x);
/// a[..., k] times b[k, n].
Tensor matmul(const Tensor& a, const Tensor& b);
/// Columns `first` to `first + count`.
Tensor slice(const Tensor& x, int64_t first, int64_t count);
/// Joins along the last axis.
Tensor concatenate(const std::vector<Tensor>& parts);
/// The `rows` of `x`, as [1, count, columns]. They are int32 [1, count], and -1 gives zeros.
Tensor pick_rows(const Tensor& x, const Tensor& rows);
Tensor mean_squared_error(const Tensor& prediction, const Tensor& target);
/// The mean over rows of -log softmax(logits)[target]. `targets` is int32; a row whose target is
/// negative counts as 0, and a target past the last column gives NaN.
Tensor cross_entropy(const Tensor& logits, const Tensor& targets);

// The fused set.

/// One place in a model that drops activations. It is off if the rate is 0 or there are no keys.
struct DropoutSite {
  float rate = 0;
  Tensor keys;  ///< int32 [batch]: a random key for each sequence.
  uint32_t site = 0;
  uint32_t first_head = 0;  ///< Where ranks share the heads: the number of this one's first.
};

/// scale * table[ids] + places[t], as [batch, length, width] in `dtype`. `ids` is int32
/// [batch, length], and `places` is optional. The table has the `held` ids, and any other gives
/// zeros. The row of `padding_id` gets no gradient from here.
Tensor embedding(const Tensor& ids, const Tensor& table, DType dtype, const Tensor& places = {},
                 Range held = Range::everything(), int64_t padding_id = -1, float scale = 1);

/// A low-rank change to a matrix (LoRA). Each part adds scale * up down dropout(x) to a run of the
/// outputs. The parts' `down` matrices are stacked, so that one product serves them all.
struct Adapter {
  struct Part {
    const Tensor* up;  ///< [outputs, rank]
    int64_t first_output;
    float scale = 1;
  };
  const Tensor* down = nullptr;             ///< [the sum of the parts' ranks, inputs]
  std::vector<Part> parts;                  ///< In the order of their outputs.
  DropoutSite dropout;                      ///< Without keys.
  int64_t first_input = 0, all_inputs = 0;  ///< Where ranks share the inputs: this one's place.
  Tensor slot_scales;  ///< Only an `AdapterStack` has these: float32 [parts, adapters].
};

/// What a matrix's products in FP8 remember of the sizes of their operands.
struct Float8Ranges {
  struct Range {
    Tensor numbers;  ///< Two float32 zeros at first.
    bool is_known = false;
  };
  Range input, weight, gradient;
};

/// Where the rows of an input are in runs that each have their own weights. See `kernel::Groups`.
struct RowGroups {
  Tensor offsets;  ///< int32. Absent: all rows are one run.
  int64_t multiple = 1;

  int64_t count() const { return offsets ? offsets.count() - 1 : 1; }
};

/// Weights, [outputs, inputs], with all that a product needs to know of them.
struct Matrix : Tensor {
  // NOLINTNEXTLINE(google-explicit-constructor)
  Matrix(Tensor weights = {}, const Adapter* change = nullptr, Tensor keys = {},
         Float8Ranges* ranges = nullptr)
      : Tensor(std::move(weights)),
        adapter(change),
        dropout_keys(std::move(keys)),
        float8(ranges) {}

  const Adapter* adapter;
  Tensor dropout_keys;   ///< For the adapter's dropout.
  Float8Ranges* float8;  ///< With these, the products are in FP8.
  Tensor adapter_ids;    ///< For a stack: int32, which of its adapters each row has, or -1.
  RowGroups groups;      ///< With these, it is one matrix above another, as its adapter's are.

  int64_t outputs() const { return rows() / groups.count(); }
};

/// x weight^T + bias.
Tensor linear(const Tensor& x, const Matrix& weight, const Tensor& bias = {});

/// x weight^T in float32, whatever the arithmetic. It has no gradient.
Tensor project_logits(const Tensor& x, const Tensor& weight);

/// Turns each logit z into cap * tanh(z / cap) in place, unless `cap` is 0. It has no gradient.
void cap_logits(const Tensor& logits, float cap);

struct MlpWeights {
  Matrix up;
  Tensor up_bias;  ///< Optional, as the other is.
  Matrix down;
  Tensor down_bias;
};

/// linear(activation(linear(x, up)), down). With `recomputes`, it keeps none of its hidden layer,
/// and backward runs the up projection again. With `only_for_backward`, the result is left
/// unspecified, which spares a recomputed block its last product.
Tensor mlp(const Tensor& x, const MlpWeights& weights, Activation activation,
           bool recomputes = false, bool only_for_backward = false);

struct NormWeights {
  NormKind kind = NormKind::layer;
  float eps = 1e-5F;
  Tensor gain, bias;  ///< The bias is optional.
  GainForm gain_form = {};
};

struct SumAndNorm {
  Tensor sum, normed;
};

/// residual + dropout(delta + delta_bias), and its norm. `residual` and `delta_bias` are optional.
/// With dropout, `delta` is [batch, length, width]. Beside a residual, `sum_scale` may be one
/// number that multiplies the sum. It gets no gradient. Beside one, `post_norm` may also be an RMS
/// norm with no bias that `delta` goes through first, if neither of them needs a gradient.
SumAndNorm add_norm(const Tensor& residual, const Tensor& delta, const NormWeights& weights,
                    const DropoutSite& dropout = {}, const Tensor& delta_bias = {},
                    const Tensor& sum_scale = {}, const NormWeights& post_norm = {});

/// Sequences whose new tokens lie end to end in one row. On a GPU, nothing checks the words.
struct SequenceTable {
  /// int32. For each sequence: its first token in the row, how many it has, the first one's
  /// position, and where among these words the numbers of its cache pages begin.
  Tensor words;
  int64_t count = 0;
  int64_t singles = 0;  ///< This many come first, and have one new token each.
  int64_t longest = 0;  ///< No sequence has more new tokens,
  int64_t context = 0;  ///< or more in all.
};

/// One layer's part of a KV cache.
struct LayerCache {
  /// [pages, kv_heads, page_size, head_size]. A page's size is a multiple of 64.
  Tensor keys, values;
  SequenceTable sequences;
  /// Elements between pages, where other layers' lie. The tensors then only give the first page's
  /// place.
  int64_t page_gap = 0;
};

/// An RMS norm of each query head and each key head, before the rotation. Absent without gains.
struct QueryKeyNorm {
  Tensor query_gain, key_gain;  ///< [head_size]
  float eps = 1e-6F;
  float gain_offset = 0;    ///< Added to each gain.
  bool has_values = false;  ///< Each value head is normalised too, with no gain.
};

/// Rows that each hold several sequences, end to end. Absent: a row is one sequence.
struct Packing {
  Tensor positions;  ///< int32 [batch, length]: each token's, in its own sequence.
  Tensor following;  ///< The same: how many tokens of that sequence come after it.
  /// Where sequences share their first tokens, a row may hold those once. Attention then works on
  /// the whole sequences, and `following` is theirs. In all of these, -1 stands for none.
  struct Unshared {
    Tensor tokens, positions;  ///< For each place in those: its token of the row, and its position.
    Tensor places;             ///< For each token of the row: its first place.
    Tensor firsts, repeats;    ///< `tokens`, at the first places alone, and at the others alone.
  } unshared = {};
};

/// Causal self-attention over `qkv`, [batch, length, qkv_width], whose memory it reuses if no other
/// tensor shares it. `frequencies`, float32 [head_size / 2], turns on rotary positions. With a
/// `cache` there is no gradient or packing, and the tokens follow those in it and are appended to
/// it. `added_bias` is one that `qkv` already includes, but gives no gradient: it gets that here.
/// `sinks`, [heads], are scores that take a share of each softmax and add nothing.
Tensor attention(Tensor qkv, const AttentionShape& shape, const Tensor& frequencies = {},
                 const LayerCache* cache = nullptr, const DropoutSite& dropout = {},
                 const Tensor& added_bias = {}, const QueryKeyNorm& norm = {},
                 const Packing& packing = {}, const Tensor& sinks = {});

struct TokenRows;

/// Where ranks share the rows of a head, each padded to the same number: this one's part.
struct ClassShare {
  int64_t first = 0;
  int index = 0, parts = 1;
  std::function<void(const Tensor&)> sum_over_parts;
};

/// An output projection, whose logits are x weight^T. Only the first `classes` rows of `weight`
/// count, and any `rows` stand in for some of them.
struct Head {
  Tensor weight;
  int64_t classes = 0;
  ClassShare share;
  const TokenRows* rows = nullptr;
  float cap = 0;  ///< As in `cap_logits`.
};

/// `scale` times the summed cross-entropy of the head's logits, as a float32 scalar. Negative
/// targets are ignored.
///
/// The logits exist only a chunk at a time, so on a tape the gradients are computed here and now.
/// The result must then be the very tensor that backward starts from; hence `scale`. If no other
/// tensor shares the memory of `x`, its gradient takes that over. `factor`, an optional float32
/// scalar, multiplies `scale`. With `picked`, as in `pick_rows`, only those rows of `x` are
/// multiplied, and the targets are theirs.
Tensor linear_cross_entropy(Tensor x, const Head& head, const Tensor& targets, float scale,
                            const Tensor& factor = {}, const Tensor& picked = {});

struct TokenScores {
  Tensor losses;     ///< float32, in the shape of the targets; 0 where a target is negative.
  Tensor likeliest;  ///< int32, in the same shape.
};

/// The same for each row, from float32 logits, and with no gradient.
TokenScores score_tokens(Tensor x, const Head& head, const Tensor& targets,
                         const Tensor& picked = {});

}  // namespace backspool
