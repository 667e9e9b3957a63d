#include "framework/ops/projection.h"

namespace backspool {
namespace {

/// Backward reads `pre` anyway and can rebuild the activation's output from it, for a little time.
/// That is worth it where `pre` is already two arrays, or where backward wants another form of it.
ops::HiddenLayer worth_keeping(ops::HiddenLayer hidden, Activation activation) {
  if (inputs_per_output(activation) > 1 || hidden.act.step) hidden.act = {};
  return hidden;
}

void check_mlp(const Tensor& x, const MlpWeights& weights, Activation activation) {
  const auto& [up, up_bias, down, down_bias] = weights;
  ops::check_input("mlp", x, {up, up_bias, down, down_bias});
  ops::check_weight("mlp", x, up);
  require(up.outputs() == down.columns() * inputs_per_output(activation),
          "mlp: the up weights, {}, do not fit the down weights, {}", up.shape(), down.shape());
  ops::check_weight("mlp", x.view(0, {0, down.columns()}), down);
  ops::check_like("mlp", "the up bias", up_bias, x, {up.rows()});
  ops::check_like("mlp", "the down bias", down_bias, x, {down.rows()});
  require((up.float8 == nullptr) == (down.float8 == nullptr),
          "mlp: only one of its matrices is in FP8");
}

}  // namespace

Tensor mlp(const Tensor& x, const MlpWeights& weights, Activation activation, bool recomputes,
           bool only_for_backward) {
  using Wanted = ops::Projection::Wanted;
  check_mlp(x, weights, activation);
  const auto up = ops::Projection::of(weights.up, weights.up_bias);
  const auto down = ops::Projection::of(weights.down, weights.down_bias);
  const bool tracked = needs_grad(x) || up->needs_grad() || down->needs_grad();

  const ops::Operand input = up->as_input(x);
  const ops::HiddenLayer hidden =
      up->forward_into(*down, input, activation, tracked ? Wanted::both : Wanted::act);
  Tensor y = x.empty_like(x.shape().with(-1, weights.down.outputs()));
  only_for_backward ? down->skip_forward(hidden.act) : down->forward(hidden.act, y);
  if (!tracked) return y;

  ops::on_gradient(y, [up, down, activation, saved = up->save(input, recomputes),
                       kept = recomputes ? ops::HiddenLayer() : worth_keeping(hidden, activation)](
                          const Tensor& dy) mutable {
    const ops::Operand input = saved.get();
    if (!kept.pre)
      kept = worth_keeping(up->forward_into(*down, input, activation, Wanted::pre), activation);
    const ops::Operand dpre = down->backward_into(*up, down->as_gradient(dy), kept, activation);
    up->backward(dpre, input, saved.grad);
  });
  return y;
}

}  // namespace backspool
