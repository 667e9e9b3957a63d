// LoRA trains W + (alpha / rank) B A in place of a matrix W, where A and B are thin.
//
// peft adapts the modules of transformers, so each tensor of the base's files gets its own A and B,
// though the decoder may hold several of them as one matrix. framework/ops/adapter.h has the
// arithmetic. The ranks cut A and B as they cut W: where they share W's rows, each has those rows
// of B and all of A, and where they share its columns, those columns of A and all of B.
#include "models/lora.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "framework/backends/backend.h"
#include "framework/core/reporting.h"

namespace backspool {
namespace {

std::string module_of(const StoredTensor& tensor) {
  return tensor.name.substr(0, tensor.name.rfind('.'));
}

Range rows_of(const StoredTensor& tensor) {
  return Range{0, tensor.shape[tensor.transposed ? 1 : 0]}.shifted(tensor.first_row);
}

/// The tensors that the spec's targets name. If it has none, it gets them all.
std::vector<StoredTensor> targeted(const LanguageModel& base, LoraSpec& spec) {
  std::vector<StoredTensor> tensors = base.stored_tensors();
  std::erase_if(tensors, [](const StoredTensor& tensor) {
    return tensor.parameter == nullptr || tensor.parameter->role != Role::matrix;
  });
  std::set<std::string> all;
  for (const StoredTensor& tensor : tensors)
    all.insert(module_of(tensor).substr(module_of(tensor).rfind('.') + 1));
  if (spec.targets.empty()) spec.targets.assign(all.begin(), all.end());
  for (const std::string& target : spec.targets) {
    const auto is_named = [&](const auto& t) { return LoraSpec::names(target, module_of(t)); };
    if (std::ranges::any_of(tensors, is_named)) continue;
    refuse("LoRA's target {} is not a matrix of this model's blocks; those are {}", excerpt(target),
           fmt::join(all, ", "));
  }
  std::erase_if(tensors, [&](const StoredTensor& tensor) {
    return std::ranges::none_of(spec.targets, [&](const std::string& target) {
      return LoraSpec::names(target, module_of(tensor));
    });
  });
  return tensors;
}

}  // namespace

AdaptedModel::AdaptedModel(std::unique_ptr<LanguageModel> base, LoraSpec spec)
    : LanguageModel(base->mesh()), base_(std::move(base)), spec_(std::move(spec)) {
  const std::vector<StoredTensor> chosen = targeted(*base_, spec_);
  is_transposed_ = chosen.front().transposed;
  for (const StoredTensor& tensor : base_->stored_tensors()) {
    if (!is_vocabulary(tensor)) continue;
    if (tensor.parameter->role == Role::head) {
      is_tied_ = false;
      head_ = train_tokens(tensor, spec_.head_tokens);
    } else {
      embedding_name_ = module_of(tensor).substr(module_of(tensor).rfind('.') + 1);
      embedding_ = train_tokens(tensor, spec_.embedding_tokens);
    }
  }
  if (is_tied_ && !spec_.head_tokens.empty())
    refuse(
        "the adapter's trainable_token_indices names lm_head, which is tied; merge it with peft");
  for (auto first = chosen.begin(), end = first; first != chosen.end(); first = end) {
    while (end != chosen.end() && end->parameter == first->parameter) ++end;
    adapt(*first->parameter, {first, end});
  }
}

AdaptedModel::Tokens AdaptedModel::train_tokens(const StoredTensor& table,
                                                const std::vector<int32_t>& ids) {
  constexpr int64_t kRowMultiple = 8;  // As a GPU's products want.
  if (ids.empty()) return {};
  if (std::ranges::max(ids) >= vocab_size())
    refuse("the adapter trains token {}, and its base has {}", std::ranges::max(ids), vocab_size());
  if (mesh().tensor.size() > 1 && !std::ranges::is_sorted(ids))
    refuse("ranks cannot share trainable_token_indices that are not in order; export the adapter");
  // The ranks hold and share these rows as they do the table's.
  const Parameter& frozen = *table.parameter;
  Tokens tokens{&frozen};
  std::vector<Piece> pieces;
  for (Piece piece : frozen.pieces) {
    std::ranges::copy_if(ids, std::back_inserter(tokens.own),
                         [&](int32_t id) { return piece.rows.contains(id); });
    const int64_t first =
        std::ranges::count_if(ids, [&](int32_t id) { return id < piece.rows.first; });
    piece.rows = {first, first + std::ssize(tokens.own)};
    if (!tokens.own.empty()) pieces.push_back(piece);
  }
  tokens.values = &store().declare(frozen.name + ".trained", {std::ssize(ids), frozen.width()}, {},
                                   Cut::of_rows(pieces), kRowMultiple, {Role::embedding});
  const std::string ending = ".token_adapter.trainable_tokens_delta";
  tensors_.push_back(
      {"base_model.model." + module_of(table) + ending, tokens.values->shape, tokens.values});
  return tokens;
}

void AdaptedModel::allocate(ParameterStore::Use use) {
  const DType dtype = base_->store().precision().activations;
  store().allocate(base_->store().device(), {dtype, dtype}, use);
  for (Tokens* tokens : {&embedding_, &head_}) {
    if (!tokens->own.empty())
      tokens->rows.emplace(tokens->values->value, tokens->table->value, tokens->own, classes());
  }
}

void AdaptedModel::start_token_rows(WeightArray& to) const {
  for (const Tokens* tokens : {&embedding_, &head_}) {
    if (!tokens->rows) continue;
    const Parameter& p = *tokens->values;
    const std::vector<float> start = tokens->rows->frozen.to_floats();
    p.for_each_patch(Range::everything(), to.held[p.group], [&](const Patch& patch) {
      to.write(p.group, patch.offset, {&start[patch.offset - p.offset]}, patch.count());
    });
  }
}

bool is_vocabulary(const StoredTensor& tensor) {
  return tensor.parameter != nullptr &&
         (tensor.parameter->name == "tokens" || tensor.parameter->role == Role::head);
}

void AdaptedModel::adapt(const Parameter& weight, const std::vector<StoredTensor>& parts) {
  const int64_t rank = spec_.rank, inputs = weight.width();
  const bool is_held = !weight.pieces.empty(), cuts_inputs = weight.columns.count() < inputs;
  // Each rank has all of it, and finds a part of its gradient.
  const Cut shared =
      is_held
          ? Cut::of_rows({Piece{.is_copy = !mesh().tensor.is_first(), .sharers = mesh().tensor}})
          : Cut::nothing();
  // A starts with the deviation of peft's uniform noise, and B as zeros.
  const Parameter& down =
      store().declare(weight.name + ".lora_down", {std::ssize(parts) * rank, inputs},
                      {.deviation = 1 / std::sqrt(3 * static_cast<float>(inputs))},
                      cuts_inputs ? Cut::of_columns(weight.columns) : shared, 1,
                      {.heights = std::vector(parts.size(), rank)});
  Adapter& adapter = adapters_.emplace_back(
      Adapter{.down = &down.value,
              .scale = static_cast<float>(spec_.alpha / static_cast<double>(rank)),
              .dropout = {.rate = static_cast<float>(spec_.dropout),
                          .site = static_cast<uint32_t>(random_key(0, down.name))},
              .first_input = weight.columns.first,
              .all_inputs = inputs});
  for (const StoredTensor& part : parts) {
    const Range rows = rows_of(part);
    std::vector<Piece> pieces;
    int64_t first_output = 0;
    for (Piece piece : weight.pieces) {
      first_output += piece.rows.within({0, rows.first}).count();
      piece.rows = piece.rows.within(rows).shifted(-rows.first);
      if (piece.rows.count() > 0) pieces.push_back(piece);
    }
    const Parameter& up =
        store().declare(fmt::format("{}.lora_up.{}", weight.name, adapter.parts.size()),
                        {rows.count(), rank}, {}, cuts_inputs ? shared : Cut::of_rows(pieces));
    const std::string name = "base_model.model." + module_of(part);
    const std::string bare = "base_model.model." + module_of({part.aliases.at(0)});
    const auto add = [&](const char* ending, const Shape& shape, const Parameter& p, int64_t row) {
      tensors_.push_back({name + ending, shape, &p, row, false, {bare + ending}});
    };
    add(".lora_A.weight", {rank, inputs}, down, std::ssize(adapter.parts) * rank);
    add(".lora_B.weight", up.shape, up, 0);
    adapter.parts.push_back({&up.value, first_output});
  }
  base_->store().adapt(weight, adapter);
}

void drop_absent_targets(LoraSpec& spec, const LanguageModel& base) {
  const std::vector<StoredTensor> stored = base.stored_tensors();
  const auto is_absent = [&](const std::string& target) {
    // A tied head is a module with no tensor of its own.
    return target != "lm_head" && std::ranges::none_of(stored, [&](const StoredTensor& tensor) {
             return LoraSpec::names(target, module_of(tensor));
           });
  };
  if (!std::ranges::all_of(spec.targets, is_absent)) std::erase_if(spec.targets, is_absent);
}

std::unique_ptr<LanguageModel> with_adapters(std::unique_ptr<LanguageModel> base,
                                             const LoraSpec& spec) {
  if (spec.rank == 0) return base;
  return std::make_unique<AdaptedModel>(std::move(base), spec);
}

}  // namespace backspool
