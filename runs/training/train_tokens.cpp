#include "runs/training/train_tokens.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>

#include "framework/core/reporting.h"
#include "models/families/family.h"
#include "models/lora.h"
#include "runs/loading/merged_weights.h"
#include "runs/settings/config_file.h"

namespace backspool {
namespace {

float squared_gap(const float* a, const float* b, int64_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += (a[i] - b[i]) * (a[i] - b[i]);
  return sum;
}

/// Pretraining treats alike all the tokens that it never meets. Their rows decay to nothing, or
/// drift together until no hidden state can tell them apart.
void add_untrained(const MergedWeights& weights, const StoredTensor& table,
                   const std::vector<int32_t>& tokens, std::set<int32_t>& untrained) {
  constexpr float kNear = 0.05F;  // As a share of a row's norm.
  const int64_t width = table.shape[1];
  const std::vector<float> zeros(width);
  std::vector<std::vector<float>> rows;
  std::vector<float> nearest(tokens.size(), INFINITY);
  rows.reserve(tokens.size());
  for (const int32_t id : tokens) rows.push_back(weights.read(table, {id, id + 1}, DType::float32));
  double squares = 0;
  for (const Range band : MergedWeights::bands_of(table)) {
    const std::vector<float> others = weights.read(table, band, DType::float32);
    for (int64_t id = band.first; id < band.end; ++id) {
      const float* other = &others[(id - band.first) * width];
      squares += squared_gap(other, zeros.data(), width);
      for (size_t i = 0; i < tokens.size(); ++i) {
        if (id != tokens[i])
          nearest[i] = std::min(nearest[i], squared_gap(other, rows[i].data(), width));
      }
    }
  }
  const double usual = squares / static_cast<double>(table.shape[0]);
  for (size_t i = 0; i < tokens.size(); ++i) {
    const float own = squared_gap(rows[i].data(), zeros.data(), width);
    if (own <= kNear * kNear * usual || nearest[i] <= kNear * kNear * own)
      untrained.insert(tokens[i]);
  }
}

/// The added tokens that the examples have, and the one that ends their replies.
std::vector<int32_t> markers_in(const Plan& plan) {
  std::vector<bool> is_used(plan.model.spec.vocab_size);
  std::vector<int32_t> ids(plan.data.train.size());
  plan.data.train.read(0, ids);
  for (const int32_t id : ids) is_used[id] = true;
  std::set<int32_t> markers;
  if (plan.data.end_of_turn >= 0) markers.insert(plan.data.end_of_turn);
  for (const ListedToken& listed : plan.model.tokenizer->added_tokens()) {
    const int32_t id = listed.token.id;
    if (id < std::ssize(is_used) && is_used[id]) markers.insert(id);
  }
  return {markers.begin(), markers.end()};
}

std::set<int32_t> untrained_markers(const Plan& plan) {
  std::set<int32_t> untrained;
  if (!plan.data.conversations && plan.groups(false) == 0) return untrained;
  const std::vector<int32_t> markers = markers_in(plan);
  if (markers.empty()) return untrained;
  int64_t known =
      plan.model.stored_vocab_size > 0 ? plan.model.stored_vocab_size : plan.model.spec.vocab_size;
  if (!plan.config.chat_template.empty()) {  // It may have added tokens.
    if (const auto own = Tokenizer::from(read_tokenizer_files(plan.model.base_folder)))
      known = std::min(known, own->size());
  }
  for (const int32_t id : markers) {
    if (id >= known) untrained.insert(id);
  }
  const MergedWeights weights(plan.model);
  for (const StoredTensor& tensor : weights.tensors()) {
    if (is_vocabulary(tensor)) add_untrained(weights, tensor, markers, untrained);
  }
  return untrained;
}

int32_t token_named(const std::string& name, const ModelSource& model) {
  int32_t id = -1;
  const auto [end, error] = std::from_chars(name.data(), name.data() + name.size(), id);
  if (error != std::errc() || end != name.data() + name.size()) {
    const auto ids = model.tokenizer ? model.tokenizer->encode(name) : std::vector<int32_t>();
    id = ids.size() == 1 ? ids[0] : -1;
  }
  if (id >= 0 && id < model.spec.vocab_size) return id;
  refuse("lora_train_tokens has {}, which is not one token of {}; give tokens or their ids",
         excerpt(name), model.name);
}

}  // namespace

void choose_train_tokens(Plan& plan) {
  TrainConfig& config = plan.config;
  LoraSpec& lora = plan.model.lora;
  if (config.lora_rank == 0 || plan.resumed || plan.model.folder.empty()) return;
  std::set<int32_t> tokens;
  bool is_auto = true;
  for (const std::string& list : config.lora_train_tokens) {
    for (const std::string& name : split_list(list)) {
      is_auto = is_auto && name == "auto";
      if (name != "auto" && name != "none") tokens.insert(token_named(name, plan.model));
      if (name == "auto" && lora.rank == 0) tokens.merge(untrained_markers(plan));
    }
  }
  if (config.lora_train_tokens.empty() && lora.rank == 0) tokens = untrained_markers(plan);
  if (lora.rank > 0) {
    if (is_auto || tokens == std::set(lora.embedding_tokens.begin(), lora.embedding_tokens.end()))
      return;
    refuse("lora_train_tokens is not that of the adapter {}; remove the key", config.init_from);
  }
  if (tokens.empty()) return;
  if (std::ssize(tokens) > LoraSpec::kMostTokens)
    refuse("lora_train_tokens passes the limit of {} tokens", LoraSpec::kMostTokens);
  lora.embedding_tokens.assign(tokens.begin(), tokens.end());
  if (!plan.model.spec.tie_embeddings) lora.head_tokens = lora.embedding_tokens;
  if (plan.chosen.contains("learning_rate") && !config.embedding_lr) {
    config.embedding_lr = 3e-3;  // They have much further to go than the adapters.
    config.resolve();
    plan.chosen.emplace("embedding_lr");
  }
  if (!is_auto) return;
  std::vector<std::string> names;
  names.reserve(tokens.size());
  for (const int32_t id : tokens) names.push_back(excerpt(plan.model.tokenizer->bytes_of(id)));
  note_once(fmt::format("note: the base has not learnt {}, so the adapter trains their rows too",
                        fmt::join(names, ", ")));
}

}  // namespace backspool
