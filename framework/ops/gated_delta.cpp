#include "framework/ops/gated_delta.h"

#include "framework/ops/support.h"
#include "framework/ops/whole_sequences.h"

namespace backspool {
namespace {

void check_delta(const Tensor& x, const DeltaShape& shape, const DeltaWeights& w) {
  ops::check_input("gated_delta", x, {w.taps, w.log_rate, w.step_bias, w.gain});
  require(shape.is_supported(), "gated_delta: its heads or its convolution are not supported");
  require(x.shape().rank() == 3 && x.columns() == shape.width(),
          "gated_delta: x is {}, not [batch, length, {}]", x.shape(), shape.width());
  require(w.taps && w.log_rate && w.step_bias && w.gain, "gated_delta: a weight is absent");
  ops::check_like("gated_delta", "the taps", w.taps, x, {shape.taps * shape.channels()});
  ops::check_like("gated_delta", "the rates", w.log_rate, x, {shape.value_heads});
  ops::check_like("gated_delta", "the steps' bias", w.step_bias, x, {shape.value_heads});
  ops::check_like("gated_delta", "the gain", w.gain, x, {shape.value_size});
}

kernel::DeltaRows rows_of(const Tensor& x, const Packing& packing, const LayerStates* states) {
  if (states == nullptr) {
    if (packing.positions) ops::check_ids("gated_delta", packing.positions, x.rows());
    return {x.shape()[0], x.shape()[1], packing.positions.data<int32_t>()};
  }
  const auto& [words, count, singles, longest, context] = states->sequences;
  return {.batch = 1,
          .length = x.rows(),
          .sequences = {words.data<kernel::Sequences::Entry>(), count, singles, longest, context},
          .states = states->first.data<float>(),
          .stride = states->stride};
}

/// One call. Backward keeps the projection and the rule's output, and convolves again.
struct GatedDelta {
  Tensor x;
  DeltaShape shape;
  DeltaWeights weights;
  kernel::DeltaRows rows;
  Tensor positions, out;

  /// The arrays that `kernel` fills.
  struct Inputs {
    Tensor qkv, gates;
    kernel::DeltaInputs kernel;
  };

  Inputs convolved() const {
    Inputs in{x.empty_like({x.rows(), shape.channels()}),
              Tensor::empty(x.device(), {x.rows(), shape.value_heads, 2})};
    in.kernel = {
        x,    weights.taps, weights.log_rate, weights.step_bias, in.qkv, in.gates.data<float>(),
        rows, shape};
    launch(x.device(), in.kernel);
    return in;
  }
  kernel::DeltaRule rule(const Inputs& in) const {
    return {in.qkv, in.gates.data<float>(), out, rows, shape};
  }
  kernel::GatedNorm norm(const Tensor& y) const {
    return {out, x.view(shape.channels(), {1}), weights.gain, y, x.rows(), shape, weights.eps};
  }

  /// Returns the gradient of the rule's output, and writes z's part of `dx`.
  Tensor through_norm(const Tensor& dy, const Tensor& dx) const {
    Tensor dout = out.empty_like();
    const Tensor terms = Grad(weights.gain) ? out.empty_like() : Tensor();
    launch(x.device(),
           kernel::GatedNormBackward{norm({}), dy, dout, dx.view(shape.channels(), {1}), terms});
    ops::add_column_sums(Grad(weights.gain), terms, shape.value_size);
    return dout;
  }

  void backward(const Tensor& dy) const {
    Device& device = x.device();
    const int64_t tokens = x.rows(), heads = shape.value_heads;
    const Tensor dx = x.empty_like(), dv = out.empty_like();
    const Tensor dqk = x.empty_like({tokens, heads, 2, shape.key_size});
    const Tensor dgates = Tensor::empty(device, {tokens, heads, 2}), terms = dgates.empty_like();
    const kernel::DeltaGradients d{dqk, dv, dgates.data<float>()};
    Inputs in = convolved();
    launch(device, kernel::DeltaRuleBackward{rule(in), through_norm(dy, dx), d});
    in.qkv = {};
    const Float32Gradient dtaps{Grad(weights.taps)};
    launch(device,
           kernel::DeltaInputsBackward{in.kernel, d, dx, dtaps.target(), terms.data<float>()});
    dtaps.finish();
    ops::add_column_sums(Grad(weights.log_rate), terms.view(0, {tokens, heads}), heads);
    ops::add_column_sums(Grad(weights.step_bias), terms.view(tokens * heads, {tokens, heads}),
                         heads);
    Grad(x).add(dx);
  }
};

}  // namespace

Tensor gated_delta(const Tensor& x, const DeltaShape& shape, const DeltaWeights& weights,
                   const Packing& packing, const LayerStates* states) {
  check_delta(x, shape, weights);
  if (packing.unshared.tokens) {
    const Tensor whole = ops::to_whole_sequences(x, packing);
    return ops::to_shared_row(gated_delta(whole, shape, weights, {packing.unshared.positions}),
                              packing);
  }
  const GatedDelta call{x,
                        shape,
                        weights,
                        rows_of(x, packing, states),
                        packing.positions,
                        x.empty_like(x.shape().with(-1, shape.value_width()))};
  launch(x.device(), call.rule(call.convolved()));
  Tensor y = call.out.empty_like();
  launch(x.device(), call.norm(y));
  if (states == nullptr &&
      needs_grad(x, weights.taps, weights.log_rate, weights.step_bias, weights.gain)) {
    ops::on_gradient(y, [call](const Tensor& dy) { call.backward(dy); });
  }
  return y;
}

}  // namespace backspool
