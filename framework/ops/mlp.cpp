#include "framework/ops/adapter.h"
#include "framework/ops/float8.h"

namespace backspool {

Tensor mlp(const Tensor& x, const MlpWeights& weights, Activation activation) {
  const auto& [up, up_bias, down, down_bias] = weights;
  ops::check_input("mlp", x, {up, up_bias, down, down_bias});
  ops::check_weight("mlp", x, up);
  const int64_t rows = x.rows();
  const int64_t hidden = down.columns();
  require(up.rows() == hidden * inputs_per_output(activation),
          "mlp: the up weights, {}, do not fit the down weights, {}", up.shape(), down.shape());
  ops::check_like("mlp", "the up bias", up_bias, x, {up.rows()});
  ops::check_like("mlp", "the down bias", down_bias, x, {down.rows()});
  if (up.float8 != nullptr) return ops::float8_mlp(x, weights, activation);

  const bool tracked = needs_grad(x, up, up_bias, down, down_bias, ops::AdapterPass::trained(up),
                                  ops::AdapterPass::trained(down));
  Tensor pre = tracked ? x.empty_like({rows, up.rows()}) : Tensor();
  Tensor act = x.empty_like({rows, hidden});
  ops::check_weight("mlp", act, down);
  ops::AdapterPass up_adapter(up, x);
  launch(x.device(), kernel::MlpUp{.x = x,
                                   .weight = up,
                                   .bias = up_bias,
                                   .pre = pre,
                                   .out = act,
                                   .rows = rows,
                                   .width = x.columns(),
                                   .hidden = hidden,
                                   .activation = activation,
                                   .adapter = up_adapter.forward_term()});
  Tensor y = x.empty_like(x.shape().with(-1, down.rows()));
  ops::AdapterPass down_adapter(down, act);
  down_adapter.launch_with(x.device(), ops::project(act, down, down_bias, y));
  if (!tracked) return y;

  // Backward reads `pre` anyway and can rebuild the activation's output from it, for a little time.
  // That is worth it where `pre` is already two arrays.
  if (inputs_per_output(activation) > 1) act = {};
  ops::on_gradient(
      y, [x, weights, pre, act, activation, up_adapter, down_adapter](const Tensor& dy) mutable {
        const Grad ddown(weights.down);
        const Float32Gradient dup_bias{Grad(weights.up_bias)};
        ops::add_column_sums(Grad(weights.down_bias), dy, dy.columns());
        {
          const bool reads_act = ddown || weights.down.adapter != nullptr;
          const Tensor rebuilt =
              reads_act && !act ? x.empty_like({x.rows(), weights.down.columns()}) : Tensor();
          launch(x.device(), kernel::MlpDownBackward{.dy = dy,
                                                     .down_weight = weights.down,
                                                     .pre = pre,
                                                     .out = rebuilt,
                                                     .dbias = dup_bias.target(),
                                                     .rows = x.rows(),
                                                     .width = dy.columns(),
                                                     .hidden = weights.down.columns(),
                                                     .activation = activation,
                                                     .adapter = down_adapter.backward_term(dy)});
          dup_bias.finish();
          ops::add_weight_gradient(weights.down, dy, act ? act : rebuilt);
          down_adapter.add_down_gradient(act ? act : rebuilt);
        }
        ops::add_gradients(weights.up, up_adapter, x, pre);
      });
  return y;
}

}  // namespace backspool
