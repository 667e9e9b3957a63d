#include "framework/objectives/distillation.h"

#include "framework/autograd/tape.h"
#include "framework/core/reporting.h"

namespace backspool {

RowLosses TextDistillation::compare(Tensor hidden, const Batch& batch) const {
  Tensor taught;
  {
    const NoGrad paused;
    taught = teacher_.model->hidden_states(batch.ids, {.packing = batch.packing});
  }
  if (batch.picked) {
    taught = pick_rows(taught, batch.picked);
    hidden = pick_rows(hidden, batch.picked);
  }
  return linear_kl_divergence(
      std::move(hidden), model().output(), taught, teacher_.model->output(), batch.targets,
      {.temperature = teacher_.temperature, .target_weight = teacher_.sft_weight}, batch.scale);
}

Tensor TextDistillation::loss(Tensor hidden, const Batch& batch) const {
  return compare(std::move(hidden), batch).total;
}

Tensor TextDistillation::token_losses(Tensor hidden, const Batch& batch) const {
  return compare(std::move(hidden), batch).each;
}

std::vector<Examples> ReplyDistillation::own_share(const std::vector<ReplyGroup>& drawn) const {
  const Range share = student_.mesh().data.share({0, std::ssize(drawn)});
  std::vector<Examples> groups;
  for (int64_t i = share.first; i < share.end; ++i) groups.push_back(drawn[i].sequences());
  return groups;
}

Tensor ReplyDistillation::loss(const GroupBatch& batch, int64_t tokens, Recompute recompute) const {
  Tensor taught;
  {
    const NoGrad paused;
    taught = batch.hidden_states(*teacher_.model);
  }
  const KlTerms terms{.temperature = teacher_.temperature, .is_reverse = true};
  const Tensor factor = Tensor::full(taught.device(), {}, 1 / static_cast<float>(tokens));
  return linear_kl_divergence(batch.hidden_states(student_, recompute), student_.output(), taught,
                              teacher_.model->output(), batch.targets(), terms, factor)
      .total;
}

UpdateReport ReplyDistillation::add_gradient(int64_t iter, Gradient& gradient) {
  const std::vector<ReplyGroup> drawn = replies_->draw(iter);
  const auto use = [&](const GroupBatch& batch) {
    Tensor part = loss(batch, drawn_tokens(drawn), batching_.recompute);
    gradient.add_loss(part);
    return part;
  };
  backpropagate_batches(student_, own_share(drawn), batching_.batch * batching_.length, gradient,
                        use);
  return replies_->report(iter, drawn);
}

Estimate ReplyDistillation::estimate(bool is_held_out, int64_t count) {
  if (!is_held_out) return {};
  const std::vector<ReplyGroup> drawn = replies_->draw_held_out(count);
  double total = 0;
  for_each_batch(student_.store().device(), own_share(drawn), batching_.batch * batching_.length,
                 [&](const GroupBatch& batch) {
                   if (student_.mesh().world.size() == 1) check_stop();
                   total += loss(batch, drawn_tokens(drawn), {}).item();
                 });
  student_.mesh().data.sum_on_host({&total, 1});
  return {total};
}

}  // namespace backspool
