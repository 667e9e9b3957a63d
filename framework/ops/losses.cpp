#include <algorithm>

#include "framework/ops/support.h"
#include "framework/ops/token_rows.h"

namespace backspool {
namespace {

/// How many rows of logits exist at a time. All chunks are equal. A GPU's may grow by a quarter to
/// reach 4,096 rows, as with fewer the product for their gradient leaves much of the card idle.
int64_t rows_per_chunk(const Tensor& x, int64_t columns, DType dtype) {
  const int64_t row_bytes = columns * size_of(dtype);
  const int64_t bytes =
      x.device().info().is_gpu ? std::clamp<int64_t>(4096 * row_bytes, 1 << 30, 5 << 28) : 1 << 28;
  const int64_t most = std::max<int64_t>(bytes / row_bytes / 128, 1) * 128;
  return round_up(ceil_div(x.rows(), ceil_div(x.rows(), most)), 128);
}

/// Calls `use(first_row, rows_of_x, room_for_their_logits)` for each chunk.
template <class Use>
void for_each_chunk(std::string_view op, const Tensor& x, const Tensor& weight, int64_t classes,
                    const Tensor& targets, DType dtype, Use use) {
  ops::check_input(op, x, {weight, targets});
  ops::check_weight(op, x, weight);
  ops::check_ids(op, targets, x.rows());
  require(classes > 0 && classes <= weight.rows(), "{}: weights {} do not hold {} classes", op,
          weight.shape(), classes);
  const int64_t step = rows_per_chunk(x, weight.rows(), dtype);
  for (int64_t first = 0; first < x.rows(); first += step) {
    const Tensor part = x.view_rows(first, std::min(step, x.rows() - first));
    use(first, part, Tensor::empty(x.device(), {part.rows(), weight.rows()}, dtype));
  }
}

void launch_loss(Device& device, const kernel::CrossEntropy& k, const ClassShare& share) {
  if (share.parts == 1) return launch(device, k);
  const Tensor all =
      Tensor::full(device, {share.parts, k.rows, sizeof(LogitSummary) / sizeof(float)}, 0);
  auto* summaries = all.data<LogitSummary>();
  launch(device, kernel::SummarizeLogits{.logits = k.logits,
                                         .targets = k.targets,
                                         .summaries = summaries + share.index * k.rows,
                                         .rows = k.rows,
                                         .columns = k.columns,
                                         .classes = k.classes,
                                         .first_class = share.first});
  share.sum_over_parts(all);
  launch(device,
         kernel::SplitCrossEntropy{
             .own = k, .summaries = summaries, .parts = share.parts, .first_class = share.first});
}

Tensor total_of(const Tensor& losses, kernel::Scale scale) {
  Tensor total = Tensor::empty(losses.device(), {});
  launch(losses.device(),
         kernel::Sum{.x = losses, .out = {total}, .count = losses.count(), .scale = scale});
  return total;
}

}  // namespace

Tensor linear_cross_entropy(Tensor x, const Tensor& weight, int64_t classes, const Tensor& targets,
                            float scale, const ClassShare& share, const Tensor& factor,
                            const TokenRows* rows) {
  constexpr std::string_view kOp = "linear_cross_entropy";
  ops::check_input(kOp, x, {factor});
  require(!factor || (factor.count() == 1 && factor.dtype() == DType::float32),
          "{}: the factor is not one float32 number", kOp);
  const kernel::Scale both{scale, factor.data<float>()};
  const bool tracked = needs_grad(x, weight);
  const Tensor losses = Tensor::empty(x.device(), {x.rows()});
  const Tensor dx = !needs_grad(x)  ? Tensor()
                    : x.is_unique() ? x.view(0, x.shape())
                                    : x.empty_like();
  ops::MatrixGradient dhead(tracked ? weight : Tensor(), x.dtype());
  const auto use = [&](int64_t first, const Tensor& part, const Tensor& logits) {
    const kernel::HeadLoss k{.loss = {.logits = logits,
                                      .targets = targets.data<int32_t>() + first,
                                      .losses = losses.data<float>() + first,
                                      .rows = part.rows(),
                                      .columns = logits.columns(),
                                      .classes = classes,
                                      .write_gradient = tracked,
                                      .scale = both},
                             .x = part,
                             .head = weight,
                             .dx = dx ? Out(dx.view_rows(first, part.rows())) : Out(),
                             .dhead = dhead.next(),
                             .width = part.columns()};
    if (share.parts == 1 && rows == nullptr) return launch(x.device(), k);
    Tensor dchosen;
    k.in_steps([&]<class Step>(const Step& step) {
      if constexpr (std::is_same_v<Step, kernel::CrossEntropy>) {
        if (rows != nullptr) rows->add_to_logits(part, logits);
        launch_loss(x.device(), step, share);
        if (rows != nullptr && tracked) dchosen = rows->add_gradient(part, logits);
      } else {
        launch(x.device(), step);
      }
    });
    if (dchosen && dx) rows->add_input_gradient(dchosen, dx.view_rows(first, part.rows()));
  };
  for_each_chunk(kOp, x, weight, classes, targets, x.dtype(), use);
  dhead.finish();
  Tensor loss = total_of(losses, both);
  if (!tracked) return loss;
  if (dx) Grad(x).add(dx);
  on_backward([dloss = track(loss), kOp] {
    require(dloss.is_root(), "{}: backward must start from its result; put any factor in `scale`",
            kOp);
    dloss.take();
  });
  return loss;
}

TokenScores score_tokens(const Tensor& x, const Tensor& weight, int64_t classes,
                         const Tensor& targets, const ClassShare& share, const TokenRows* rows) {
  TokenScores scores{Tensor::empty(targets.device(), targets.shape()), targets.empty_like()};
  for_each_chunk("score_tokens", x, weight, classes, targets, DType::float32,
                 [&](int64_t first, const Tensor& part, const Tensor& logits) {
                   launch(x.device(), ops::project(part, weight, {}, logits));
                   if (rows != nullptr) rows->add_to_logits(part, logits);
                   launch_loss(x.device(),
                               {.logits = logits,
                                .targets = targets.data<int32_t>() + first,
                                .losses = scores.losses.data<float>() + first,
                                .argmax = scores.likeliest.data<int32_t>() + first,
                                .rows = logits.rows(),
                                .columns = logits.columns(),
                                .classes = classes},
                               share);
                 });
  return scores;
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
  Tensor loss = total_of(losses, per_row);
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
