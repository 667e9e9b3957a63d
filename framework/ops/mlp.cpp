#include "framework/ops/adapter.h"
#include "framework/ops/float8.h"

namespace backspool {
namespace {

/// An MLP's hidden layer, before its activation and after.
struct HiddenLayer {
  Tensor pre, act;
};

HiddenLayer project_up(const Tensor& x, const MlpWeights& weights, Activation activation,
                       const ops::AdapterPass& adapter, bool for_backward) {
  HiddenLayer hidden{for_backward ? x.empty_like({x.rows(), weights.up.rows()}) : Tensor(),
                     x.empty_like({x.rows(), weights.down.columns()})};
  ops::check_weight("mlp", hidden.act, weights.down);
  launch(x.device(), kernel::MlpUp{.x = x,
                                   .weight = weights.up,
                                   .bias = weights.up_bias,
                                   .pre = hidden.pre,
                                   .out = hidden.act,
                                   .rows = x.rows(),
                                   .width = x.columns(),
                                   .hidden = hidden.act.columns(),
                                   .activation = activation,
                                   .adapter = adapter.forward_term()});
  return hidden;
}

/// Backward reads `pre` anyway and can rebuild the activation's output from it, for a little time.
/// That is worth it where `pre` is already two arrays.
HiddenLayer worth_keeping(HiddenLayer hidden, Activation activation) {
  if (inputs_per_output(activation) > 1) hidden.act = {};
  return hidden;
}

/// Takes `dy` through the down projection and the activation. `hidden.pre` becomes its gradient.
void take_back_down(const Tensor& dy, const HiddenLayer& hidden, const MlpWeights& weights,
                    Activation activation, ops::AdapterPass& adapter) {
  const Float32Gradient dup_bias{Grad(weights.up_bias)};
  ops::add_column_sums(Grad(weights.down_bias), dy, dy.columns());
  const bool reads_act = Grad(weights.down) || weights.down.adapter != nullptr;
  const Tensor rebuilt =
      reads_act && !hidden.act ? dy.empty_like({dy.rows(), weights.down.columns()}) : Tensor();
  launch(dy.device(), kernel::MlpDownBackward{.dy = dy,
                                              .down_weight = weights.down,
                                              .pre = hidden.pre,
                                              .out = rebuilt,
                                              .dbias = dup_bias.target(),
                                              .rows = dy.rows(),
                                              .width = dy.columns(),
                                              .hidden = weights.down.columns(),
                                              .activation = activation,
                                              .adapter = adapter.backward_term(dy)});
  dup_bias.finish();
  const Tensor& act = hidden.act ? hidden.act : rebuilt;
  ops::add_weight_gradient(weights.down, dy, act);
  adapter.add_down_gradient(act);
}

}  // namespace

Tensor mlp(const Tensor& x, const MlpWeights& weights, Activation activation, bool recomputes) {
  const auto& [up, up_bias, down, down_bias] = weights;
  ops::check_input("mlp", x, {up, up_bias, down, down_bias});
  ops::check_weight("mlp", x, up);
  require(up.rows() == down.columns() * inputs_per_output(activation),
          "mlp: the up weights, {}, do not fit the down weights, {}", up.shape(), down.shape());
  ops::check_like("mlp", "the up bias", up_bias, x, {up.rows()});
  ops::check_like("mlp", "the down bias", down_bias, x, {down.rows()});
  if (up.float8 != nullptr) return ops::float8_mlp(x, weights, activation, recomputes);

  const bool tracked = needs_grad(x, up, up_bias, down, down_bias, ops::AdapterPass::trained(up),
                                  ops::AdapterPass::trained(down));
  ops::AdapterPass up_adapter(up, x);
  const HiddenLayer hidden = project_up(x, weights, activation, up_adapter, tracked);
  Tensor y = x.empty_like(x.shape().with(-1, down.rows()));
  ops::AdapterPass down_adapter(down, hidden.act);
  down_adapter.launch_with(x.device(), ops::project(hidden.act, down, down_bias, y));
  if (!tracked) return y;

  ops::on_gradient(y, [saved = Saved(x), weights, activation, up_adapter, down_adapter,
                       kept = recomputes ? HiddenLayer() : worth_keeping(hidden, activation)](
                          const Tensor& dy) mutable {
    const Tensor x = saved.get();
    if (!kept.pre)
      kept = worth_keeping(project_up(x, weights, activation, up_adapter, true), activation);
    take_back_down(dy, kept, weights, activation, down_adapter);
    ops::add_gradients(weights.up, up_adapter, x, kept.pre);
  });
  return y;
}

}  // namespace backspool
