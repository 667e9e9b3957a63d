#include "framework/ops/logit_chunks.h"

namespace backspool {
namespace {

/// The largest chunks of at most `most` rows that are about equal.
int64_t even_chunk(int64_t rows, int64_t most) {
  return round_up(ceil_div(rows, ceil_div(rows, most)), 128);
}

/// The `picked` rows of `x`, or all. Their chunks are no larger than those of all its rows would
/// be, so picking never takes more memory.
ops::HeadInput picked_input(std::string_view op, Tensor x, const Head& head, const Tensor& targets,
                            const Tensor& picked, DType logits) {
  ops::check_input(op, x);
  ops::check_weight(op, x, head.weight);
  int64_t chunk = even_chunk(x.rows(), ops::most_logit_rows(head, logits));
  if (picked) {
    x = pick_rows(x, picked);
    chunk = even_chunk(x.rows(), chunk);
  }
  return {op, std::move(x), head, targets, chunk};
}

}  // namespace

Tensor linear_cross_entropy(Tensor x, const Head& head, const Tensor& targets, float scale,
                            const Tensor& factor, const Tensor& picked) {
  constexpr std::string_view kOp = "linear_cross_entropy";
  ops::check_input(kOp, x, {factor});
  require(!factor || (factor.count() == 1 && factor.dtype() == DType::float32),
          "{}: the factor is not one float32 number", kOp);
  const ops::RowLoss each{.is_tracked = needs_grad(x, head.weight),
                          .scale = {scale, factor.data<float>()}};
  const DType dtype = x.dtype();
  const ops::HeadInput input = picked_input(kOp, std::move(x), head, targets, picked, dtype);
  Tensor loss = ops::total_of(ops::backpropagate_chunks(input, each), each.scale);
  if (each.is_tracked) ops::record_as_root(kOp, loss);
  return loss;
}

TokenScores score_tokens(Tensor x, const Head& head, const Tensor& targets, const Tensor& picked) {
  return ops::score_chunks(
      picked_input("score_tokens", std::move(x), head, targets, picked, DType::float32));
}

Tensor cross_entropy(const Tensor& logits, const Tensor& targets) {
  ops::check_input("cross_entropy", logits, {targets});
  ops::check_ids("cross_entropy", targets, logits.rows());
  const bool tracked = needs_grad(logits);
  const float per_row = 1 / static_cast<float>(logits.rows());
  const Tensor losses = Tensor::empty(logits.device(), {logits.rows()});
  const Tensor gradient = tracked ? logits.clone() : logits;
  launch(logits.device(), kernel::CrossEntropy{.logits = gradient,
                                               .targets = targets.data<int32_t>(),
                                               .losses = losses.data<float>(),
                                               .rows = logits.rows(),
                                               .columns = logits.columns(),
                                               .classes = logits.columns(),
                                               .write_gradient = tracked,
                                               .scale = per_row});
  Tensor loss = ops::total_of(losses, per_row);
  if (!tracked) return loss;
  ops::on_gradient(loss, [gradient, dlogits = Grad(logits)](const Tensor& dloss) {
    dlogits.add(multiply(gradient, dloss.to(gradient.dtype())));
  });
  return loss;
}

Tensor mean_squared_error(const Tensor& prediction, const Tensor& target) {
  ops::check_input("mean_squared_error", prediction, {target});
  ops::check_input("mean_squared_error", target);
  ops::check_like("mean_squared_error", "the target", target, prediction, prediction.shape());
  const Tensor error = subtract(prediction, target);
  return mean(multiply(error, error));
}

}  // namespace backspool
