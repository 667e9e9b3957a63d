#include "framework/nn/language_model.h"

#include "framework/backends/backend.h"
#include "framework/distributed/ops.h"
#include "framework/ops/token_rows.h"

namespace backspool {
namespace {

ClassShare share_among(const Group& group, Range classes) {
  return {classes.first, group.rank(), group.size(), [group](const Tensor& x) { group.sum(x); }};
}

}  // namespace

Tensor LanguageModel::hidden_states(const Tensor& ids, const Pass& pass) const {
  const Group& stages = mesh().pipeline;
  const Tensor input = stages.is_first() ? Tensor() : blank_boundary(ids.shape());
  stages.exchange(stages.rank() - 1, {}, input);
  Tensor output = run_stage(ids, input, pass);
  stages.exchange(stages.rank() + 1, output, {});
  return output;
}

Head LanguageModel::output(float temperature) const {
  return {head(), classes().count(), share_among(mesh().tensor, classes()), head_rows(),
          logit_cap() / temperature};
}

Tensor LanguageModel::loss(Tensor hidden, const Tensor& targets, float scale, const Tensor& factor,
                           const Tensor& picked) const {
  hidden = fan_out(hidden, mesh().tensor);
  return linear_cross_entropy(std::move(hidden), output(), targets, scale, factor, picked);
}

// In these two, a rank that lacks a result adds zeros to it.

TokenScores LanguageModel::score(Tensor hidden, const Tensor& targets, const Tensor& picked) const {
  const auto zeros = [&](DType dtype) {
    return Tensor::full(store_.device(), targets.shape(), 0, dtype);
  };
  TokenScores scores = mesh().pipeline.is_last()
                           ? score_tokens(std::move(hidden), output(), targets, picked)
                           : TokenScores{zeros(DType::float32), zeros(DType::int32)};
  mesh().pipeline.sum(scores.losses);
  mesh().pipeline.sum(scores.likeliest);
  return scores;
}

Tensor LanguageModel::own_logits(const Tensor& hidden, const AdapterChoice& /*adapters*/,
                                 float cap) const {
  Tensor own = project_logits(hidden, head());
  if (const TokenRows* rows = head_rows()) rows->add_to_logits(hidden, own);
  cap_logits(own, cap);
  return own;
}

Tensor LanguageModel::logits(const Tensor& hidden, const AdapterChoice& adapters,
                             float temperature) const {
  const Tensor cooled = temperature == 1 ? hidden : scale(hidden, 1 / temperature);
  const float cap = logit_cap() / temperature;
  if (mesh().model.size() == 1) return own_logits(cooled, adapters, cap);
  Tensor all = Tensor::full(store_.device(), hidden.shape().with(-1, vocab_size()), 0);
  if (mesh().pipeline.is_last()) {
    const Tensor own = own_logits(cooled, adapters, cap);
    launch(all.device(), kernel::Copy{.from = own,
                                      .to = {all.view(classes().first, {classes().count()})},
                                      .rows = all.rows(),
                                      .columns = classes().count(),
                                      .from_stride = own.columns(),
                                      .to_stride = all.columns()});
  }
  mesh().model.sum(all);
  return all;
}

int64_t LanguageModel::active_parameters() const {
  int64_t active = store_.count();
  for (const Parameter& p : store_.parameters()) {
    if (p.groups > 1) active -= p.shape.count() / p.groups * (p.groups - routers().used);
  }
  return active;
}

}  // namespace backspool
