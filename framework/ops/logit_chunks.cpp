#include "framework/ops/logit_chunks.h"

#include <algorithm>
#include <utility>

#include "framework/ops/token_rows.h"

namespace backspool::ops {
namespace {

/// Calls `use(first_row, rows_of_x, room_for_their_logits)` for each chunk.
template <class Use>
void for_each_chunk(const HeadInput& input, DType dtype, Use use) {
  const Tensor& x = input.x;
  for (int64_t first = 0; first < x.rows(); first += input.chunk) {
    const Tensor part = x.view_rows(first, std::min(input.chunk, x.rows() - first));
    use(first, part, Tensor::empty(x.device(), {part.rows(), input.head.weight.rows()}, dtype));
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

/// For a loss that knows no cap. It works on a copy of the capped logits, as the cap's derivative
/// needs them after it.
template <class Loss>
void under_cap(kernel::CrossEntropy k, const Tensor& logits, Loss loss) {
  const float cap = std::exchange(k.cap, 0);
  cap_logits(logits, cap);
  if (cap == 0 || !k.write_gradient) return loss(k);
  const Tensor gradient = logits.clone();
  k.logits = gradient;
  loss(k);
  launch(logits.device(), kernel::Map{.function = kernel::Map::Function::soft_cap_backward,
                                      .a = gradient,
                                      .b = logits,
                                      .out = logits,
                                      .count = logits.count(),
                                      .b_count = logits.count(),
                                      .cap = cap});
}

}  // namespace

// A GPU's chunk may grow by a quarter to reach 4,096 rows, as with fewer the product for their
// gradient leaves much of the card idle. Beside a quantised head, which it must expand, memory
// matters more.
int64_t most_logit_rows(const Head& head, DType dtype) {
  require(static_cast<bool>(head.weight), "the head is absent; is its store allocated?");
  const int64_t row_bytes = std::max<int64_t>(head.weight.rows(), 1) * size_of(dtype);
  int64_t bytes = 1 << 28;
  if (head.weight.device().info().is_gpu) {
    bytes = is_quantized(head.weight.dtype())
                ? std::clamp<int64_t>(1024 * row_bytes, 1 << 28, 1 << 30)
                : std::clamp<int64_t>(4096 * row_bytes, 1 << 30, 5 << 28);
  }
  return std::max<int64_t>(bytes / row_bytes / 128, 1) * 128;
}

HeadInput::HeadInput(std::string_view op, Tensor x, const Head& head, const Tensor& targets,
                     int64_t chunk)
    : x(std::move(x)), head(head), targets(targets), chunk(chunk) {
  check_input(op, this->x, {head.weight, targets});
  check_weight(op, this->x, head.weight);
  check_ids(op, targets, this->x.rows());
  require(head.classes > 0 && head.classes <= head.weight.rows(),
          "{}: weights {} do not hold {} classes", op, head.weight.shape(), head.classes);
}

void find_logits(const Tensor& x, const Head& head, const Tensor& logits) {
  launch(x.device(), project(x, head.weight, {}, logits));
  if (head.rows != nullptr) head.rows->add_to_logits(x, logits);
  cap_logits(logits, head.cap);
}

TokenScores score_chunks(const HeadInput& input) {
  const Tensor& targets = input.targets;
  TokenScores scores{Tensor::empty(targets.device(), targets.shape()), targets.empty_like()};
  const auto use = [&](int64_t first, const Tensor& part, const Tensor& logits) {
    find_logits(part, input.head, logits);
    launch_loss(part.device(),
                {.logits = logits,
                 .targets = targets.data<int32_t>() + first,
                 .losses = scores.losses.data<float>() + first,
                 .argmax = scores.likeliest.data<int32_t>() + first,
                 .rows = logits.rows(),
                 .columns = logits.columns(),
                 .classes = input.head.classes},
                input.head.share);
  };
  for_each_chunk(input, DType::float32, use);
  return scores;
}

Tensor backpropagate_chunks(const HeadInput& input, const RowLoss& loss) {
  const Tensor& x = input.x;
  const Head& head = input.head;
  const TokenRows* rows = head.rows;
  Tensor losses = Tensor::empty(x.device(), {x.rows()});
  const Tensor dx = !loss.is_tracked || !Grad(x) ? Tensor()
                    : x.is_unique()              ? x.view(0, x.shape())
                                                 : x.empty_like();
  MatrixGradient dhead(loss.is_tracked ? head.weight : Tensor(), x.dtype());
  const auto use = [&](int64_t first, const Tensor& part, const Tensor& logits) {
    const kernel::HeadLoss k{
        .loss = {.logits = logits,
                 .targets = input.targets.data<int32_t>() + first,
                 .losses = losses.data<float>() + first,
                 .rows = part.rows(),
                 .columns = logits.columns(),
                 .classes = head.classes,
                 .write_gradient = loss.is_tracked,
                 .scale = loss.scale,
                 .weights = loss.weights ? loss.weights.data<float>() + first : nullptr,
                 .cap = head.cap},
        .x = part,
        .head = head.weight,
        .dx = dx ? Out(dx.view_rows(first, part.rows())) : Out(),
        .dhead = dhead.next(),
        .width = part.columns()};
    if (head.share.parts == 1 && rows == nullptr && !loss.instead) return launch(x.device(), k);
    Tensor dchosen;
    k.in_steps([&]<class Step>(const Step& step) {
      if constexpr (std::is_same_v<Step, kernel::CrossEntropy>) {
        if (rows != nullptr) rows->add_to_logits(part, logits);
        under_cap(step, logits, [&](const kernel::CrossEntropy& plain) {
          loss.instead ? loss.instead(first, plain) : launch_loss(x.device(), plain, head.share);
        });
        if (rows != nullptr && loss.is_tracked) dchosen = rows->add_gradient(part, logits);
      } else {
        launch(x.device(), step);
      }
    });
    if (dchosen && dx) rows->add_input_gradient(dchosen, dx.view_rows(first, part.rows()));
  };
  for_each_chunk(input, x.dtype(), use);
  dhead.finish();
  if (dx) Grad(x).add(dx);
  return losses;
}

Tensor total_of(const Tensor& losses, kernel::Scale scale) {
  Tensor total = Tensor::empty(losses.device(), {});
  launch(losses.device(),
         kernel::Sum{.x = losses, .out = {total}, .count = losses.count(), .scale = scale});
  return total;
}

void record_as_root(std::string_view op, Tensor& loss) {
  on_backward([dloss = track(loss), op] {
    require(dloss.is_root(), "{}: backward must start from its result; put any factor in `scale`",
            op);
    dloss.take();
  });
}

}  // namespace backspool::ops
