#include "framework/ops/support.h"

namespace backspool {

SumAndNorm add_norm(const Tensor& residual, const Tensor& delta, const NormWeights& weights,
                    const DropoutSite& dropout, const Tensor& delta_bias) {
  ops::check_input("add_norm", delta, {residual, weights.gain, weights.bias, delta_bias});
  require(static_cast<bool>(weights.gain), "add_norm: the gain is absent");
  ops::check_like("add_norm", "the residual", residual, delta, delta.shape());
  ops::check_like("add_norm", "the gain", weights.gain, delta, {delta.columns()});
  ops::check_like("add_norm", "the bias", weights.bias, delta, {delta.columns()});
  ops::check_like("add_norm", "the delta's bias", delta_bias, delta, {delta.columns()});
  const Dropout mask = ops::dropout_of("add_norm", dropout, delta);
  const int64_t length = mask ? delta.shape()[1] : 1;

  const bool tracked = needs_grad(residual, delta, weights.gain, weights.bias, delta_bias);
  const bool adds = residual || mask || delta_bias;
  Tensor sum = adds ? delta.empty_like() : delta.view(0, delta.shape());
  Tensor y = delta.empty_like();
  const Tensor stats = tracked ? Tensor::empty(y.device(), {y.rows(), 2}) : Tensor();
  launch(y.device(),
         kernel::AddNorm{residual, delta, weights.gain, weights.bias, adds ? sum : Out(), y,
                         stats.data<float>(), y.rows(), y.columns(), length, weights.kind,
                         weights.eps, mask, delta_bias});
  if (!tracked) return {sum, y};

  on_backward([sum = sum.view(0, sum.shape()), stats, weights, mask, length, keys = dropout.keys,
               dsum_slot = track(sum), dy_slot = track(y), dresidual = Grad(residual),
               ddelta = Grad(delta), delta_bias] {
    const Tensor dsum = dsum_slot.take();
    Tensor dy = dy_slot.take();
    if (!dy && !dsum) return;
    if (!dy) dy = Tensor::full(sum.device(), sum.shape(), 0, sum.dtype());
    const Tensor dx = dy.is_unique() ? dy : dy.empty_like();
    const Tensor dropped = mask ? dy.empty_like() : Tensor();
    const Float32Gradient dgain{Grad(weights.gain)};
    const Float32Gradient dbias{Grad(weights.bias)};
    const Float32Gradient ddelta_bias{Grad(delta_bias)};
    launch(dy.device(),
           kernel::AddNormBackward{dy, dsum, sum, weights.gain, stats.data<float>(), dx, dropped,
                                   dgain.target(), dbias.target(), dy.rows(), dy.columns(), length,
                                   weights.kind, mask, ddelta_bias.target()});
    dgain.finish();
    dbias.finish();
    ddelta_bias.finish();
    dresidual.add(dx);
    ddelta.add(mask ? dropped : dx);
  });
  return {sum, y};
}

}  // namespace backspool
