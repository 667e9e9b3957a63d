#include "framework/objectives/grpo.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "framework/autograd/tape.h"

namespace backspool {
namespace {

bool has_equal_rewards(const ReplyGroup& group) {
  return std::ranges::all_of(group.replies, [&](const DrawnReply& reply) {
    return reply.reward == group.replies[0].reward;
  });
}

std::vector<double> advantages_of(const ReplyGroup& group) {
  std::vector<double> all(group.replies.size());
  if (has_equal_rewards(group)) return all;
  const auto count = static_cast<double>(all.size());
  double mean = 0, squares = 0;
  for (const DrawnReply& reply : group.replies) mean += reply.reward / count;
  for (const DrawnReply& reply : group.replies) squares += std::pow(reply.reward - mean, 2);
  for (size_t i = 0; i < all.size(); ++i)
    all[i] = (group.replies[i].reward - mean) / (std::sqrt(squares / (count - 1)) + 1e-4);
  return all;
}

}  // namespace

/// The groups that one rank takes through the model.
struct Grpo::Share {
  void add(const ReplyGroup& group) {
    groups.push_back(group.sequences());
    for (const DrawnReply& reply : group.replies) replies.push_back(&reply);
    for (const double advantage : advantages_of(group)) advantages.push_back(advantage);
  }
  /// Compares the trainer's log-probabilities with the sampler's.
  void measure_gap(const GroupBatch& batch, const std::vector<float>& logprobs) {
    for (int64_t i = batch.sequences().first; i < batch.sequences().end; ++i) {
      const float* own = &logprobs[batch.tokens_of(i).first];
      for (const float drawn : replies[i]->logprobs) gap[0] += std::abs(*own++ - drawn);
      gap[1] += static_cast<double>(replies[i]->ids.size());
    }
  }

  double per_token = 0;  ///< 1 / the drawn tokens of the whole update.
  std::vector<Examples> groups;
  std::vector<const DrawnReply*> replies;
  std::vector<double> advantages;
  std::array<double, 2> gap = {};  ///< A sum, and its number of tokens.
};

Tensor Grpo::loss(const GroupBatch& batch, Share& own, const Gradient& gradient) const {
  const bool has_kl_term = terms_.kl_beta > 0;
  std::vector<float> reference, logprobs;
  if (has_kl_term) {
    const NoGrad paused;
    reference = batch.log_probabilities(*terms_.reference, {}, terms_.temperature).to_floats();
  }
  Tensor hidden = batch.hidden_states(model_, batching_.recompute, terms_.temperature);
  // The fused loss below rounds its logits to the hidden states' type, and the sampler does not. So
  // in bfloat16 the gap needs a product of its own, which only the first batch pays for.
  const bool is_rounded = hidden.dtype() != DType::float32;
  if (has_kl_term || (is_rounded && batch.sequences().first == 0)) {
    const NoGrad paused;
    logprobs =
        log_probabilities(hidden, model_.output(terms_.temperature), batch.targets()).to_floats();
  }

  // Of each token's cross-entropy, which is minus its log-probability.
  std::vector<float> weights(batch.targets().count());
  double rest = 0;  // What the loss has beyond that weighted sum.
  for (int64_t i = batch.sequences().first; i < batch.sequences().end; ++i) {
    for (int64_t t = batch.tokens_of(i).first; t < batch.tokens_of(i).end; ++t) {
      // The divergence's estimate is exp(d) - d - 1. Times the importance ratio, which makes its
      // gradient unbiased, it has the slope -d in the log-probability.
      const double d = has_kl_term ? reference[t] - logprobs[t] : 0;
      weights[t] = static_cast<float>(own.per_token * (own.advantages[i] + terms_.kl_beta * d));
      if (has_kl_term) rest += terms_.kl_beta * (std::expm1(d) - d + d * logprobs[t]);
    }
  }
  const Tensor each = Tensor::from_floats(hidden.device(), batch.targets().shape(), weights);
  const RowLosses losses = weighted_cross_entropy(
      std::move(hidden), model_.output(terms_.temperature), batch.targets(), each);
  gradient.add_loss(losses.total);
  if (has_kl_term) gradient.add_loss(own.per_token * rest);
  if (logprobs.empty() && !is_rounded) logprobs = scale(losses.each, -1).to_floats();
  if (!logprobs.empty()) own.measure_gap(batch, logprobs);
  return losses.total;
}

UpdateReport Grpo::add_gradient(int64_t iter, Gradient& gradient) {
  const std::vector<ReplyGroup> drawn = replies_->draw(iter);
  std::vector<const ReplyGroup*> useful;
  for (const ReplyGroup& group : drawn) {
    if (terms_.kl_beta > 0 || !has_equal_rewards(group)) useful.push_back(&group);
  }
  const Group& ranks = model_.mesh().data;
  const Range share = ranks.share({0, std::ssize(useful)});
  Share own{.per_token = 1 / static_cast<double>(drawn_tokens(drawn))};
  for (int64_t i = share.first; i < share.end; ++i) own.add(*useful[i]);

  const int64_t places = batching_.batch * batching_.length;
  if (useful.empty()) {  // There is nothing to learn, but one group still shows the gap.
    Share first;
    first.add(drawn[0]);
    for_each_batch(model_.store().device(), first.groups, places, [&](const GroupBatch& batch) {
      first.measure_gap(batch, batch.log_probabilities(model_, {}, terms_.temperature).to_floats());
    });
    own.gap = first.gap;
  }
  backpropagate_batches(model_, own.groups, places, gradient,
                        [&](const GroupBatch& batch) { return loss(batch, own, gradient); });
  UpdateReport report = replies_->report(iter, drawn);
  ranks.sum_on_host(own.gap);
  report.metrics.push_back({"logprob_gap", own.gap[0] / own.gap[1]});
  return report;
}

Estimate Grpo::estimate(bool is_held_out, int64_t count) {
  if (!is_held_out) return {};
  const std::vector<ReplyGroup> drawn = replies_->draw_held_out(count);
  double total = 0;
  for (const ReplyGroup& group : drawn) total += group.replies[0].reward;
  const double reward = total / static_cast<double>(drawn.size());
  return {0 - reward, {{"reward", reward}}};
}

}  // namespace backspool
