#include "framework/ops/head.h"

#include <algorithm>

#include "framework/ops/logit_chunks.h"

namespace backspool {

Tensor log_probabilities(Tensor x, const Head& head, const Tensor& targets) {
  constexpr std::string_view kOp = "log_probabilities";
  const Tensor losses =
      ops::score_chunks({kOp, x, head, targets, ops::most_logit_rows(head, DType::float32)}).losses;
  Tensor y = ops::map(kernel::Map::Function::identity, losses, {}, -1);
  if (!needs_grad(x, head.weight)) return y;
  // A log-probability is minus a cross-entropy, so its gradient is that one's, times -dy.
  ops::on_gradient(y, [x = std::move(x), head, targets, kOp](const Tensor& dy) mutable {
    const int64_t chunk = ops::most_logit_rows(head, x.dtype());
    ops::backpropagate_chunks({kOp, std::move(x), head, targets, chunk},
                              {.is_tracked = true, .scale = -1, .weights = dy});
  });
  return y;
}

RowLosses weighted_cross_entropy(Tensor x, const Head& head, const Tensor& targets,
                                 const Tensor& weights) {
  constexpr std::string_view kOp = "weighted_cross_entropy";
  require(weights.dtype() == DType::float32 && weights.count() == x.rows(),
          "{}: {} rows need as many float32 weights, not {}", kOp, x.rows(), weights.shape());
  const int64_t chunk = ops::most_logit_rows(head, x.dtype());
  const ops::RowLoss loss{.is_tracked = needs_grad(x, head.weight), .scale = 1, .weights = weights};
  RowLosses losses{ops::backpropagate_chunks({kOp, std::move(x), head, targets, chunk}, loss)};
  losses.total = ops::total_of(multiply(losses.each, weights.view(0, losses.each.shape())), 1);
  if (loss.is_tracked) ops::record_as_root(kOp, losses.total);
  return losses;
}

RowLosses linear_kl_divergence(Tensor x, const Head& head, const Tensor& teacher_x,
                               const Head& teacher, const Tensor& targets, const KlTerms& terms,
                               const Tensor& factor) {
  constexpr std::string_view kOp = "linear_kl_divergence";
  // Two chunks of logits exist at a time.
  const int64_t chunk = ops::most_logit_rows(teacher, teacher_x.dtype()) / 2;
  const ops::HeadInput taught(kOp, teacher_x, teacher, targets, chunk);
  require(head.share.parts == 1 && teacher.share.parts == 1, "{}: ranks share the classes", kOp);
  require(x.dtype() == teacher_x.dtype(), "{}: the two models compute in different types", kOp);
  require(terms.temperature > 0, "{}: the temperature is {}", kOp, terms.temperature);
  const auto compare = [&](int64_t first, kernel::CrossEntropy own) {
    const Tensor part = taught.x.view_rows(first, own.rows);
    const Tensor logits = part.empty_like({own.rows, teacher.weight.rows()});
    ops::find_logits(part, teacher, logits);
    own.classes = std::min(head.classes, teacher.classes);
    launch(part.device(), kernel::KlDivergence{.own = own,
                                               .teacher = logits,
                                               .teacher_columns = logits.columns(),
                                               .temperature = terms.temperature,
                                               .is_reverse = terms.is_reverse,
                                               .target_weight = terms.target_weight});
  };
  const ops::RowLoss loss{.is_tracked = needs_grad(x, head.weight),
                          .scale = {1, factor.data<float>()},
                          .instead = compare};
  RowLosses losses{ops::backpropagate_chunks({kOp, std::move(x), head, targets, chunk}, loss)};
  losses.total = ops::total_of(losses.each, loss.scale);
  if (loss.is_tracked) ops::record_as_root(kOp, losses.total);
  return losses;
}

}  // namespace backspool
