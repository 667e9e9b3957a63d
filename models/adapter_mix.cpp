#include "models/adapter_mix.h"

#include <algorithm>

#include "framework/core/error.h"

namespace backspool {
namespace {

/// Such a norm's rows are parts of a token, such as heads, so no token's adapter can choose it.
bool is_of_inner_norm(const Parameter& p) {
  return p.name.ends_with("rms.gain") || p.name.find(".attention.") != std::string::npos;
}

}  // namespace

LanguageModel* AdapterMix::add(const LoraSpec& spec, int64_t vocab_size) {
  members_.push_back(
      {spec.rank > 0 ? std::make_unique<AdaptedModel>(frozen_, spec) : nullptr, vocab_size});
  return members_.back().model.get();
}

void AdapterMix::allocate(Device& device, Precision precision, ParameterStore::Use use) {
  require(use == ParameterStore::Use::inference, "AdapterMix: it cannot be trained");
  store().allocate(device, {precision.activations, precision.activations}, use);
  for (int32_t i = 0; i < std::ssize(members_); ++i) {
    if (members_[i].model) mix_.members[i] = &members_[i].model->adaptation();
  }
  refuse_inner_norms();
  stack_matrices();
  hide_unknown_tokens();
}

void AdapterMix::refuse_inner_norms() const {
  for (const StoredTensor& tensor : base().stored_tensors()) {
    if (tensor.parameter == nullptr || !is_of_inner_norm(*tensor.parameter)) continue;
    for (const auto& [number, adaptation] : mix_.members) {
      if (!adaptation->replaces(tensor.parameter->value)) continue;
      refuse("an adapter that saves {} cannot share a batch; serve it by itself, or `export` it",
             module_of(tensor));
    }
  }
}

void AdapterMix::stack_matrices() {
  for (const Parameter& matrix : base().store().parameters()) {
    if (matrix.role != Role::matrix || matrix.pieces.empty()) continue;
    std::vector<const Adapter*> adapters(members_.size());
    for (const auto& [number, adaptation] : mix_.members)
      adapters[number] = AdapterChoice{.adaptation = adaptation}.low_rank(matrix.value);
    if (matrix.groups > 1 && std::ranges::any_of(adapters, std::identity()))
      refuse("an adapter of experts cannot share a batch; serve it by itself, or `export` it");
    mix_.low_rank[&matrix.value] = stacks_.emplace_back(adapters).adapter();
  }
}

// A token that only another adapter has added must get no share of the probability.
void AdapterMix::hide_unknown_tokens() {
  constexpr float kNever = -1e9F;
  const auto knows_all = [&](const Member& member) { return member.vocab_size == vocab_size(); };
  if (!mesh().pipeline.is_last() || std::ranges::all_of(members_, knows_all)) return;
  const int64_t columns = head().rows();
  std::vector<float> bias;
  for (const Member& member : members_) {
    for (int64_t column = 0; column < columns; ++column)
      bias.push_back(classes().first + column < member.vocab_size ? 0 : kNever);
  }
  logit_bias_ = Tensor::from_floats(store().device(), {adapter_choices(), columns}, bias);
}

Tensor AdapterMix::run_stage(const Tensor& ids, const Tensor& input, const Pass& pass) const {
  require(pass.adapters.ids.count() == ids.count() && pass.adapters.ids,
          "AdapterMix: the pass does not name each token's adapter");
  Pass own = pass;
  own.adapters.adaptation = &mix_;
  return base().run_stage(ids, input, own);
}

Tensor AdapterMix::own_logits(const Tensor& hidden, const AdapterChoice& adapters,
                              float cap) const {
  Tensor logits = project_logits(hidden, head());
  for (const auto& [number, adaptation] : mix_.members) {
    const auto [whole, rows] = adaptation->head;
    if (whole != nullptr) logits = adapters.select(number, project_logits(hidden, *whole), logits);
    if (rows != nullptr) rows->add_to_logits(adapters.masked(number, hidden), logits);
  }
  cap_logits(logits, cap);
  if (!logit_bias_) return logits;
  const Tensor bias = embedding(adapters.ids_of(hidden), logit_bias_, DType::float32);
  return backspool::add(logits, bias.view(0, logits.shape()));
}

}  // namespace backspool
