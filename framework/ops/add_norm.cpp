#include "framework/ops/support.h"

namespace backspool {

SumAndNorm add_norm(const Tensor& residual, const Tensor& delta, const NormWeights& weights,
                    const DropoutSite& dropout, const Tensor& delta_bias, const Tensor& sum_scale,
                    const NormWeights& post_norm) {
  ops::check_input("add_norm", delta,
                   {residual, weights.gain, weights.bias, delta_bias, sum_scale, post_norm.gain});
  require(static_cast<bool>(weights.gain), "add_norm: the gain is absent");
  ops::check_like("add_norm", "the residual", residual, delta, delta.shape());
  ops::check_like("add_norm", "the gain", weights.gain, delta, {delta.columns()});
  ops::check_like("add_norm", "the bias", weights.bias, delta, {delta.columns()});
  ops::check_like("add_norm", "the delta's bias", delta_bias, delta, {delta.columns()});
  ops::check_like("add_norm", "the sum's scale", sum_scale, delta, {1});
  require(residual || !sum_scale, "add_norm: there is no sum to scale");
  ops::check_like("add_norm", "the post-norm's gain", post_norm.gain, delta, {delta.columns()});
  require(!post_norm.gain || (residual && post_norm.kind == NormKind::rms && !post_norm.bias &&
                              !needs_grad(delta, post_norm.gain)),
          "add_norm: a post-norm is an RMS norm before a sum, with no bias and no gradient");
  const Dropout mask = ops::dropout_of("add_norm", dropout, delta);
  const int64_t length = mask ? delta.shape()[1] : 1;

  const bool tracked = needs_grad(residual, delta, weights.gain, weights.bias, delta_bias);
  const bool adds = residual || mask || delta_bias;
  Tensor sum = adds ? delta.empty_like() : delta.view(0, delta.shape());
  Tensor y = delta.empty_like();
  const Tensor stats = tracked ? Tensor::empty(y.device(), {y.rows(), 2}) : Tensor();
  launch(y.device(),
         kernel::AddNorm{.residual = residual,
                         .delta = delta,
                         .gain = weights.gain,
                         .bias = weights.bias,
                         .sum = adds ? sum : Out(),
                         .y = y,
                         .stats = stats.data<float>(),
                         .rows = y.rows(),
                         .width = y.columns(),
                         .length = length,
                         .kind = weights.kind,
                         .eps = weights.eps,
                         .dropout = mask,
                         .delta_bias = delta_bias,
                         .gain_form = weights.gain_form,
                         .sum_scale = sum_scale,
                         .post_norm = {post_norm.gain, post_norm.gain_form, post_norm.eps}});
  if (!tracked) return {sum, y};

  on_backward([sum = sum.view(0, sum.shape()), stats, weights, mask, length,
               dropout_keys = dropout.keys, dsum_slot = track(sum), dy_slot = track(y),
               dresidual = Grad(residual), ddelta = Grad(delta), delta_bias, sum_scale] {
    const Tensor dsum = dsum_slot.take();
    Tensor dy = dy_slot.take();
    if (!dy && !dsum) return;
    if (!dy) dy = Tensor::full(sum.device(), sum.shape(), 0, sum.dtype());
    const Tensor dx = dy.is_unique() ? dy : dy.empty_like();
    const Tensor dropped = mask ? dy.empty_like() : Tensor();
    const Float32Gradient dgain{Grad(weights.gain)};
    const Float32Gradient dbias{Grad(weights.bias)};
    const Float32Gradient ddelta_bias{Grad(delta_bias)};
    launch(dy.device(), kernel::AddNormBackward{.dy = dy,
                                                .dsum = dsum,
                                                .sum = sum,
                                                .gain = weights.gain,
                                                .stats = stats.data<float>(),
                                                .dx = dx,
                                                .ddelta = dropped,
                                                .dgain = dgain.target(),
                                                .dbias = dbias.target(),
                                                .rows = dy.rows(),
                                                .width = dy.columns(),
                                                .length = length,
                                                .kind = weights.kind,
                                                .dropout = mask,
                                                .ddelta_bias = ddelta_bias.target(),
                                                .gain_form = weights.gain_form,
                                                .sum_scale = sum_scale});
    dgain.finish();
    dbias.finish();
    ddelta_bias.finish();
    dresidual.add(dx);
    ddelta.add(mask ? dropped : dx);
  });
  return {sum, y};
}

}  // namespace backspool
