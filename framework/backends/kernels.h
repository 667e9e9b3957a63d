// Every kernel's arguments and contract. A back end implements one function for each struct.
// Those of attention, LoRA, experts, the delta rule, FP8, top-k gradients, Muon and generation are
// in headers beside this one.
//
// Arrays are dense and row-major, and need no alignment beyond their element's. Types:
// - Activations and vectors (gains, biases) share one type within a call: float32, or on a GPU
//   also bfloat16.
// - A weight matrix has the activations' type or, beside float32 activations, either 16-bit type.
//   A frozen one may also be of blocks, stored as [outputs, inputs]. In a forward pass with q8_0
//   or q4_0, a back end may round the other operand to 8 bits, in blocks too (see `In`).
// - The gradient of an activation has its type. Parameter gradients and statistics are float32,
//   except that a weight matrix's gradient may be bfloat16.
// Sums are taken in float32 or better, in an order that is the same on every run. The exception is
// a GPU's matrix products, whose order is fixed only once a process has timed its candidates.
#pragma once

#include <cstdint>
#include <variant>

#include "framework/backends/adapter_kernels.h"
#include "framework/backends/attention_kernels.h"
#include "framework/backends/delta_kernels.h"
#include "framework/backends/expert_kernels.h"
#include "framework/backends/float8_kernels.h"
#include "framework/backends/generation_kernels.h"
#include "framework/backends/logit_summary.h"
#include "framework/backends/optimizer_kernels.h"
#include "framework/core/dtype.h"
#include "framework/core/layer_kinds.h"
#include "framework/core/random.h"
#include "framework/core/stochastic_rounding.h"
#include "framework/core/update_rules.h"

namespace backspool::kernel {

/// A number, times one on the device if there is one. That one may change between a graph's
/// replays.
struct Scale {
  float value = 1;
  const float* factor = nullptr;

  // NOLINTNEXTLINE(google-explicit-constructor)
  Scale(float fixed = 1, const float* varying = nullptr) : value(fixed), factor(varying) {}
  BACKSPOOL_PORTABLE float get() const { return factor != nullptr ? value * *factor : value; }
};

/// out[i] = value, in any type.
struct Fill {
  Out out;
  int64_t count = 0;
  float value = 0;
};

/// out[i] = deviation * random_normal(key, i), in any float type.
struct FillNormal {
  Out out;
  int64_t count = 0;
  float deviation = 1;
  uint64_t key = 0;
};

/// to[r * to_stride + c] (+)= from[r * from_stride + c], between any two float types. A
/// `from_stride` of 0 repeats one row.
struct Copy {
  In from;
  Target to;
  int64_t rows = 1, columns = 0;
  int64_t from_stride = 0, to_stride = 0;
};

/// sums[i] = add_stochastically(sums[i], terms[i], i). The sums are bfloat16, and the terms have
/// the activations' type.
struct Accumulate {
  In terms;
  Out sums;
  int64_t count = 0;
};

/// out[i] = scale * f(a[i], b[i % b_count]). `out` may be `a`, or a `b` that does not repeat.
struct Map {
  enum class Function : uint8_t {
    // Of `a` alone.
    identity,
    sigmoid,
    tanh,
    relu,
    // Of both.
    add,
    subtract,
    multiply,
    // The gradient `a` times the derivative, found from the function's output `b`.
    sigmoid_backward,
    tanh_backward,
    relu_backward,
    // gelu_tanh(a) * b, and the gradient `a` times the derivative of gelu_tanh at `b`.
    geglu,
    gelu_backward,
    // cap * tanh(a / cap), and the gradient `a` times its derivative, from its output `b`.
    soft_cap,
    soft_cap_backward,
  };
  Function function = Function::identity;
  In a, b;
  Out out;
  int64_t count = 0, b_count = 0;
  float scale = 1;
  float cap = 0;
};

/// *out (+)= scale * the sum of x, or of its squares. `x` may be bfloat16 on any device, and `out`
/// is float32.
struct Sum {
  In x;
  Target out;
  int64_t count = 0;
  bool squares = false;
  Scale scale;
};

/// out[c] (+)= the sum over r of x[r, c]. `out` is float32, and has a row for each group.
struct ColumnSum {
  In x;
  Target out;
  int64_t rows = 0, columns = 0;
  Groups groups;
};

inline ColumnSum bias_gradient(const AttentionBackward& k) {
  return {.x = k.dqkv, .out = k.dbias, .rows = k.batch * k.length, .columns = k.shape.qkv_width()};
}

/// The softmax of each row.
struct Softmax {
  In x;
  Out y;
  int64_t rows = 0, columns = 0;
};

/// dx = y * (dy - the row's sum of dy * y).
struct SoftmaxBackward {
  In y, dy;
  Out dx;
  int64_t rows = 0, columns = 0;
};

/// Up to here a GPU's forward products read quantised weights as they are. With more rows,
/// expanding them once pays.
constexpr int kMostBlockRows = 256;

/// c[m, n] (+)= a[m, k] b[k, n] + bias[n] + adapter. `a` is an activation, `b` is an activation or
/// a weight matrix, and `c` has the type of `a` or is float32. With a bias, it has the type of `a`
/// and is overwritten. At most one operand is transposed.
struct Matmul {
  In a, b;
  In bias;  ///< Optional.
  Target c;
  int64_t m = 0, n = 0, k = 0;
  bool a_transposed = false;  ///< `a` is stored as [k, m].
  bool b_transposed = false;  ///< `b` is stored as [n, k].
  /// FP8 operands have these, as `Quantize` left them. Then `b` is transposed, at most `a` is E5M2,
  /// all sizes are multiples of 16, and the activations' type is bfloat16.
  const float *a_step = nullptr, *b_step = nullptr;
  LowRank adapter;  ///< Optional.
  /// Optional: runs of the rows of `a` as it is stored. Each has its own `b`, bias and adapter's
  /// matrix, which lie end to end. If `a` is transposed, each has its own `c` instead, and the same
  /// rows of `b`. There is then no FP8, and an adapter is one whole part with no dropout.
  Groups groups;

  /// It reads the offsets, so only their device may call it.
  BACKSPOOL_PORTABLE Matmul of_group(int64_t group) const {
    const int64_t first = groups.offsets[group], rows = groups.offsets[group + 1] - first;
    Matmul own = *this;
    own.groups = {};
    (a_transposed ? own.k : own.m) = rows;
    own.a.skip(first * (a_transposed ? m : k));
    own.b.skip(a_transposed ? first * n : group * n * k);
    own.c.skip(a_transposed ? group * m * n : first * n);
    own.bias.skip(group * n);
    own.adapter.left.skip(first * adapter.right.rank);
    own.adapter.right.parts[0].matrix.skip(group * n * adapter.right.rank);
    return own;
  }
};

/// c[i] = scale * a[i] b[i] + addend_scale * addend[i], for `count` products of one shape whose
/// matrices lie end to end. All have the activations' type.
struct BatchedMatmul {
  Matmul first;  ///< It has no bias or adapter, and overwrites `c`.
  int64_t count = 1;
  float scale = 1;
  In addend;  ///< Optional, and not `c`.
  float addend_scale = 0;

  template <class Run>
  void in_steps(Run run) const {
    const int64_t all = count * first.m * first.n, size = size_of(first.a.dtype);
    if (addend) run(Map{.a = addend, .out = first.c, .count = all, .scale = addend_scale / scale});
    for (int64_t i = 0; i < count; ++i) {
      Matmul one = first;
      one.a.data = first.a.as<char>() + i * one.m * one.k * size;
      one.b.data = first.b.as<char>() + i * one.k * one.n * size;
      one.c.data = first.c.as<char>() + i * one.m * one.n * size;
      one.c.accumulate = static_cast<bool>(addend);
      run(one);
    }
    if (scale != 1) run(Map{.a = first.c, .out = first.c, .count = all, .scale = scale});
  }
};

/// The first half of an MLP: pre = x weight^T + bias + adapter, and out = activation(pre).
struct MlpUp {
  In x;       ///< [rows, width]
  In weight;  ///< [inputs_per_output * hidden, width]
  In bias;    ///< Optional.
  Out pre;    ///< [rows, inputs_per_output * hidden]. Optional: only backward needs it.
  Out out;    ///< [rows, hidden]
  int64_t rows = 0, width = 0, hidden = 0;
  Activation activation = Activation::gelu_tanh;
  LowRank adapter;
  Groups groups;  ///< As in `Matmul`.

  Matmul product(Out into) const {
    return {.a = x,
            .b = weight,
            .bias = bias,
            .c = {into},
            .m = rows,
            .n = hidden * inputs_per_output(activation),
            .k = width,
            .b_transposed = true,
            .adapter = adapter,
            .groups = groups};
  }
};

/// Takes a gradient back through an MLP's down projection and its activation:
/// dpre = activation'(pre) * (dy down_weight + adapter).
struct MlpDownBackward {
  In dy;           ///< [rows, width]
  In down_weight;  ///< [width, hidden]
  Out pre;         ///< Holds `pre` on entry and `dpre` on return.
  Out out;         ///< Optional: receives activation(pre) again, so that it need not be kept.
  Target dbias;    ///< Optional: the column sums of `dpre`.
  int64_t rows = 0, width = 0, hidden = 0;
  Activation activation = Activation::gelu_tanh;
  LowRank adapter;
  Groups groups;  ///< As in `Matmul`.

  Matmul product(Out into) const {
    return {.a = dy,
            .b = down_weight,
            .c = {into},
            .m = rows,
            .n = hidden,
            .k = width,
            .adapter = adapter,
            .groups = groups};
  }
};

/// out[b, t] = scale * table[ids[b, t] - first_id] + positions[t]. Rows outside the table are
/// zeros.
struct Embedding {
  const int32_t* ids = nullptr;
  In table;
  In positions;  ///< Optional; of the table's type, or any float type beside blocks.
  Out out;
  int64_t batch = 0, length = 0, width = 0, table_rows = INT32_MAX, first_id = 0;
  float scale = 1;
};

/// dtable[ids[r] - first_id] += scale * dy[r] for each id within the table. Its other rows stay as
/// they are. A bfloat16 table takes each id's total as in `Accumulate`, in one part or two.
struct EmbeddingBackward {
  const int32_t* ids = nullptr;
  In dy;
  Out dtable;
  int64_t rows = 0, width = 0, table_rows = 0, first_id = 0;
  float scale = 1;
};

/// sum = (residual + dropout(delta + delta_bias)) * sum_scale, and y = norm(sum) * gain + bias,
/// where the norm sees `sum` rounded to its type. Element c of row r is element (r % length) *
/// width + c of dropout stream r / length.
struct AddNorm {
  In residual;  ///< Optional.
  In delta, gain;
  In bias;  ///< Optional.
  Out sum;  ///< Absent exactly when there is no residual, dropout or delta_bias.
  Out y;
  float* stats = nullptr;  ///< [rows, 2]: the mean (0 for rms) and 1 / deviation. Optional.
  int64_t rows = 0, width = 0, length = 1;
  NormKind kind = NormKind::layer;
  float eps = 0;
  Dropout dropout;
  In delta_bias;  ///< Optional.
  GainForm gain_form;
  In sum_scale;  ///< One number. Optional, and only with a residual.
  /// With a gain, `delta` is first replaced by its RMS norm, rounded to its type. That too is only
  /// with a residual.
  struct {
    In gain;
    GainForm gain_form;
    float eps = 0;
  } post_norm;
};

/// dx = (dsum + the norm's gradient from dy) * sum_scale, and ddelta = dropout(dx).
struct AddNormBackward {
  In dy;
  In dsum;  ///< Optional.
  In sum, gain;
  const float* stats = nullptr;
  Out dx;        ///< May be `dy`.
  Out ddelta;    ///< Present exactly when there is dropout.
  Target dgain;  ///< Optional.
  Target dbias;  ///< Optional.
  int64_t rows = 0, width = 0, length = 1;
  NormKind kind = NormKind::layer;
  Dropout dropout;
  Target ddelta_bias;  ///< Optional: the column sums of delta's gradient.
  GainForm gain_form;
  In sum_scale;  ///< Optional.
};

/// losses[r] = -log softmax(logits[r, :classes])[targets[r]]. A negative target is ignored: its
/// loss and its gradient are 0. Columns from `classes` on are padding, and may hold anything.
struct CrossEntropy {
  Out logits;  ///< [rows, columns]
  const int32_t* targets = nullptr;
  float* losses = nullptr;
  int32_t* argmax = nullptr;  ///< Each row's largest logit, the first among equals. Optional.
  int64_t rows = 0, columns = 0, classes = 0;
  /// Overwrite the logits with scale * d(loss) / d(logit), and their padding with 0.
  bool write_gradient = false;
  Scale scale;
  const float* weights = nullptr;  ///< [rows]: a further factor of each one's gradient. Optional.
  /// If not 0, the loss is of cap * tanh(logits / cap). Never with `argmax`, or as another kernel's
  /// `own`.
  float cap = 0;

  BACKSPOOL_PORTABLE float scale_of(int64_t row) const {
    return weights != nullptr ? scale.get() * weights[row] : scale.get();
  }
};

/// As `own`, but with another loss, and no argmax. With q = softmax(logits / temperature) and p the
/// same of the teacher's, it is temperature^2 * KL(p || q), or in reverse KL(q || p). To that it
/// adds `target_weight` times the cross-entropy, if the target is among the classes.
struct KlDivergence {
  CrossEntropy own;
  In teacher;  ///< [rows, teacher_columns]
  int64_t teacher_columns = 0;
  float temperature = 1;
  bool is_reverse = false;
  float target_weight = 0;
};

/// The loss of the logits x head^T, and its gradients. It is those of `in_steps`, but `loss.logits`
/// is only room to work in, and is left unspecified.
struct HeadLoss {
  CrossEntropy loss;  ///< With `write_gradient` if either gradient is present.
  In x, head;         ///< [rows, width] and [columns, width]
  Out dx;             ///< Optional; it may be `x`.
  Target dhead;       ///< Optional.
  int64_t width = 0;

  Matmul head_gradient(In inputs) const {
    inputs.rounds_products = head.rounds_products;
    return {.a = loss.logits,
            .b = inputs,
            .c = dhead,
            .m = loss.columns,
            .n = width,
            .k = loss.rows,
            .a_transposed = true};
  }
  Matmul input_gradient() const {
    return {.a = loss.logits, .b = head, .c = {dx}, .m = loss.rows, .n = width, .k = loss.columns};
  }

  template <class Run>
  void in_steps(Run run) const {
    run(Matmul{.a = x,
               .b = head,
               .c = {loss.logits},
               .m = loss.rows,
               .n = loss.columns,
               .k = width,
               .b_transposed = true});
    run(loss);
    if (dhead) run(head_gradient(x));
    if (dx) run(input_gradient());
  }
};

/// In a vocabulary-parallel loss, each rank first summarises its own classes, from `first_class`.
struct SummarizeLogits {
  In logits;  ///< [rows, columns]
  const int32_t* targets = nullptr;
  LogitSummary* summaries = nullptr;  ///< [rows]
  int64_t rows = 0, columns = 0, classes = 0, first_class = 0;
};

/// Then each does what CrossEntropy would on all the classes, but writes only its own gradients.
struct SplitCrossEntropy {
  CrossEntropy own;
  const LogitSummary* summaries = nullptr;  ///< [parts, rows]
  int64_t parts = 0, first_class = 0;
};

/// One optimizer step on a run of weights, with gradients multiplied by
/// scalars->clip_scale(*squared_norm). Nothing changes if that norm is not finite.
///
/// The gradients, weights and states share one type. If it is bfloat16, element i is rounded by
/// Rounding(scalars->rounding_key + rounding_key + i).
struct Update {
  UpdateRule rule = UpdateRule::adamw;
  const UpdateScalars* scalars = nullptr;  ///< On the device.
  const float* squared_norm = nullptr;     ///< On the device.
  float weight_decay = 0;
  In grads;
  Out weights, state1;
  Out state2;   ///< Absent for a rule with one state.
  Out rounded;  ///< Optional: receives new float32 weights in bfloat16, rounded to nearest.
  int64_t count = 0;
  float rate_factor = 1;  ///< Multiplies scalars->learning_rate.
  uint32_t rounding_key = 0;
};

using Any = std::variant<
    Fill, FillNormal, Copy, Accumulate, Map, Drop, Sum, ColumnSum, Softmax, SoftmaxBackward, Matmul,
    BatchedMatmul, AdapterDown, AdapterUpBackward, MlpUp, MlpDownBackward, Embedding,
    EmbeddingBackward, AddNorm, AddNormBackward, Attention, AttentionBackward, HeadNormBackward,
    CrossEntropy, KlDivergence, HeadLoss, SummarizeLogits, SplitCrossEntropy, Histogram, Sparsify,
    Compact, Update, MuonMomentum, MuonStep, NormalizeRows, Quantize, QuantizedActivation, Feed,
    Sample, SinksBackward, Route, RouteBackward, Combine, CombineBackward, Balance, DeltaInputs,
    DeltaInputsBackward, DeltaRule, DeltaRuleBackward, GatedNorm, GatedNormBackward>;

}  // namespace backspool::kernel
