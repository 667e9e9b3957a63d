#include "framework/ops/projection.h"

namespace backspool::ops {

std::shared_ptr<Projection> Projection::of(const Matrix& weight, const Tensor& bias) {
  if (weight.float8 != nullptr) return make_float8_projection(weight, bias);
  return std::make_shared<Projection>(weight, bias);
}

SavedInput Projection::save(const Operand& x, bool repeats) const {
  const bool is_read = repeats || Grad(weight_) || adapter_;
  return {.wide = is_read ? Saved(x.wide) : Saved(), .grad = Grad(x.wide)};
}

void Projection::forward(const Operand& x, const Tensor& y) {
  kernel::Matmul k = project(x.wide, weight_, bias_, y);
  k.adapter = adapter_.forward_term(x.wide);
  launch(y.device(), k);
}

void Projection::add_input_gradient(Target dx, const Operand& dy, const kernel::LowRank& term) {
  kernel::Matmul k = input_gradient(dx, dy.wide, weight_);
  k.adapter = term;
  launch(weight_.device(), k);
}

void Projection::add_weight_gradient(const Operand& dy, const Operand& x) {
  ops::add_weight_gradient(weight_, dy.wide, x.wide);
}

void Projection::add_bias_gradient(const Tensor& dy) const {
  add_column_sums(Grad(bias_), dy, weight_.outputs(), weight_.groups);
}

void Projection::backward(const Operand& dy, const Operand& x, const Grad& dx) {
  add_weight_gradient(dy, x);
  const kernel::LowRank term = adapter_.backward_term(dy.wide);
  adapter_.add_down_gradient(x.wide);
  if (!dx) return;
  if (!term.drop.dropout) return add_input_gradient(dx.target(), dy, term);
  // A term that goes through dropout cannot be added to what is there.
  const Tensor own = x.wide.empty_like();
  add_input_gradient({own}, dy, term);
  dx.add(own);
}

HiddenLayer Projection::forward_into(Projection& down, const Operand& x, Activation activation,
                                     Wanted wanted) {
  const Tensor& in = x.wide;
  const Tensor pre =
      wanted == Wanted::act ? Tensor() : in.empty_like({in.rows(), weight_.outputs()});
  const Tensor act = in.empty_like({in.rows(), down.weight_.columns()});
  launch(in.device(), kernel::MlpUp{.x = in,
                                    .weight = weight_,
                                    .bias = bias_,
                                    .pre = pre,
                                    .out = act,
                                    .rows = in.rows(),
                                    .width = in.columns(),
                                    .hidden = act.columns(),
                                    .activation = activation,
                                    .adapter = adapter_.forward_term(in),
                                    .groups = groups_of(weight_.groups)});
  return {pre, {act}};
}

Operand Projection::backward_into(Projection& up, const Operand& dy, const HiddenLayer& hidden,
                                  Activation activation) {
  const Tensor& gradient = dy.wide;
  const Float32Gradient dup_bias{Grad(up.bias_)};
  add_bias_gradient(gradient);
  const bool rebuilds = (Grad(weight_) || adapter_) && !hidden.act.wide;
  const Tensor rebuilt =
      rebuilds ? gradient.empty_like({gradient.rows(), weight_.columns()}) : Tensor();
  launch(gradient.device(), kernel::MlpDownBackward{.dy = gradient,
                                                    .down_weight = weight_,
                                                    .pre = hidden.pre,
                                                    .out = rebuilt,
                                                    .dbias = dup_bias.target(),
                                                    .rows = gradient.rows(),
                                                    .width = gradient.columns(),
                                                    .hidden = weight_.columns(),
                                                    .activation = activation,
                                                    .adapter = adapter_.backward_term(gradient),
                                                    .groups = groups_of(weight_.groups)});
  dup_bias.finish();
  const Tensor& act = rebuilds ? rebuilt : hidden.act.wide;
  add_weight_gradient(dy, {act});
  adapter_.add_down_gradient(act);
  return {hidden.pre};
}

}  // namespace backspool::ops
