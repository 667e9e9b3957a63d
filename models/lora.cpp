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
#include <numeric>
#include <set>

#include "framework/backends/backend.h"
#include "framework/core/reporting.h"

namespace backspool {
namespace {

bool is_of_norm(const Parameter& p) {
  return p.name.ends_with(".gain") || p.name.ends_with("norm.bias");
}

bool is_stack(const StoredTensor& tensor) { return tensor.is_matrix() && tensor.groups() > 1; }

bool names_tensor(const std::string& target, const StoredTensor& tensor) {
  if (!is_stack(tensor)) return names_module(target, module_of(tensor));
  return std::ranges::any_of(LoraSpec::expert_targets(target),
                             [&](auto& end) { return names_module(end, tensor.name); });
}

/// The tensors that the spec's targets name. If it has none, it gets the usual ones.
std::vector<StoredTensor> targeted(const LanguageModel& base, LoraSpec& spec) {
  const bool has_experts = base.routers().experts > 0;
  std::vector<StoredTensor> matrices;
  std::set<std::string> all, usual;
  std::set<std::string> others = {LoraSpec::kHead};  // A tied head has no tensor of its own.
  for (const StoredTensor& tensor : base.stored_tensors()) {
    if (!tensor.is_matrix()) continue;
    const std::string module = module_of(tensor), end = module.substr(module.rfind('.') + 1);
    if (tensor.parameter->role != Role::matrix) others.insert(module);
    if (!tensor.is_linear && !is_stack(tensor)) continue;
    matrices.push_back(tensor);
    all.insert(end);
    if (!has_experts || tensor.parameter->name.find(".attention.") != std::string::npos)
      usual.insert(end);
  }
  const auto refuse_target = [&](const std::string& target) {
    refuse("LoRA's target {} is not a matrix of this model's blocks; those are {}", excerpt(target),
           fmt::join(all, ", "));
  };
  if (spec.targets.empty() && !spec.rules.has_target_pattern())
    spec.targets.assign(usual.begin(), usual.end());
  for (const std::string& module : others) {
    if (spec.rules.adapts(spec.targets, module)) refuse_target(module);
  }
  for (const std::string& target : spec.targets) {
    if (std::ranges::none_of(matrices,
                             [&](auto& tensor) { return names_tensor(target, tensor); }) &&
        std::ranges::none_of(others, [&](auto& module) { return names_module(target, module); }))
      refuse_target(target);
  }
  std::erase_if(matrices, [&](const StoredTensor& tensor) {
    if (!is_stack(tensor)) return !spec.rules.adapts(spec.targets, module_of(tensor));
    return std::ranges::none_of(spec.targets, [&](auto& one) { return names_tensor(one, tensor); });
  });
  if (matrices.empty()) refuse("the adapter's target_modules leave none of this model's matrices");
  if (spec.dropout > 0 && std::ranges::any_of(matrices, is_stack))
    refuse("an adapter of experts cannot have dropout, here or in peft; remove lora_dropout");
  return matrices;
}

/// B's rows are in the order in which the frozen tensor's file has its outputs.
FileLayout layout_of_up(const StoredTensor& frozen, int64_t rank) {
  const FileLayout& layout = frozen.layout;
  if (!layout.start) return {};
  const int64_t outputs = frozen.height() / frozen.groups(), inputs = frozen.width();
  return FileLayout::of_rows(
      [=](int64_t row) {
        const int64_t at = layout.start(row);
        return layout.step == 1 ? at / inputs : row - row % outputs + at % outputs;
      },
      rank);
}

}  // namespace

AdaptedModel::AdaptedModel(std::shared_ptr<LanguageModel> frozen, LoraSpec spec)
    : ModelOverBase(std::move(frozen)), spec_(std::move(spec)) {
  const std::vector<StoredTensor> chosen = targeted(base(), spec_);
  is_transposed_ = chosen.front().is_linear && chosen.front().layout.step > 1;
  StoredTensor tokens;
  for (const StoredTensor& tensor : base().stored_tensors()) {
    if (!is_vocabulary(tensor)) continue;
    if (tensor.parameter->role == Role::head) {
      is_tied_ = false;
      head_ = train_tokens(tensor, spec_.head_tokens);
    } else {
      tokens = tensor;
      embedding_name_ = module_of(tensor).substr(module_of(tensor).rfind('.') + 1);
      embedding_ = train_tokens(tensor, spec_.embedding_tokens);
    }
  }
  if (is_tied_ && !spec_.head_tokens.empty())
    refuse(
        "the adapter's trainable_token_indices names lm_head, which is tied; merge it with peft");
  replace_tables(tokens);
  replace_norms();
  for (auto first = chosen.begin(), end = first; first != chosen.end(); first = end) {
    while (end != chosen.end() && end->parameter == first->parameter) ++end;
    if (is_stack(*first)) {
      adapt_experts(*first, end != chosen.end() && module_of(*end) == module_of(*first));
    } else {
      adapt(*first->parameter, {first, end});
    }
  }
}

Tensor AdaptedModel::run_stage(const Tensor& ids, const Tensor& input, const Pass& pass) const {
  store().reach({0, std::ssize(store().parameters())});
  Pass own = pass;
  own.adapters = {.adaptation = &adaptation_};
  return base().run_stage(ids, input, own);
}

const Tensor* AdaptedModel::replace(const Parameter& frozen, const std::string& name,
                                    const std::vector<Piece>& pieces, Role role) {
  const int64_t padded_rows = std::max<int64_t>(frozen.padded_shape[0], 1);
  const Parameter& own =
      store().declare(name, frozen.shape, {}, Cut::of_rows(pieces), padded_rows, {role});
  StoredTensor& saved =
      tensors_.emplace_back(StoredTensor{LoraSpec::kPrefix + name, frozen.shape, &own});
  // Beside a resized table, peft also saves both of its wrapper's copies.
  for (const char* copy : {".modules_to_save.weight", ".original_module.weight"}) {
    if (role != Role::vector) saved.aliases.push_back(module_of(saved) + copy);
  }
  return &own.value;
}

void AdaptedModel::replace_tables(const StoredTensor& embedding) {
  const Parameter& frozen = *embedding.parameter;
  const std::string head_name = std::string(LoraSpec::kHead) + ".weight";
  const auto held_if = [&](bool is_held) {
    return is_held ? std::vector{Piece{classes()}} : std::vector<Piece>();
  };
  Adaptation::Table& tokens = adaptation_.embedding;
  Adaptation::Table& logits = adaptation_.head;
  if (is_tied_ && spec_.rules.saves_tied_tables()) {
    tokens.whole = replace(frozen, embedding.name, frozen.pieces, Role::embedding);
    logits.whole = tokens.whole;
    StoredTensor again = tensors_.back();  // peft looks for it under both names.
    again.aliases.insert(again.aliases.begin(),
                         std::exchange(again.name, LoraSpec::kPrefix + head_name));
    tensors_.push_back(again);
  } else {
    if (spec_.rules.saves(module_of(embedding))) {
      tokens.whole =
          replace(frozen, embedding.name, held_if(mesh().pipeline.is_first()), Role::embedding);
    }
    if (spec_.rules.saves(LoraSpec::kHead)) {
      logits.whole = replace(is_tied_ ? frozen : base().store().find("head"), head_name,
                             held_if(mesh().pipeline.is_last()), Role::head);
    }
  }
  const Tokens& of_head = is_tied_ ? embedding_ : head_;
  if ((tokens.whole != nullptr && embedding_.values != nullptr) ||
      (logits.whole != nullptr && of_head.values != nullptr)) {
    refuse(
        "the adapter has one table in both trainable_token_indices and modules_to_save; merge it "
        "with peft");
  }
}

void AdaptedModel::replace_norms() {
  for (const StoredTensor& tensor : base().stored_tensors()) {
    if (is_vocabulary(tensor) || !spec_.rules.saves(module_of(tensor))) continue;
    const Parameter* frozen = tensor.parameter;
    if (frozen == nullptr || !is_of_norm(*frozen)) {
      refuse(
          "the adapter's modules_to_save has {}, which is not the embedding, the head or a norm; "
          "merge it with peft",
          module_of(tensor));
    }
    adaptation_.replacements[&frozen->value] =
        replace(*frozen, tensor.name, frozen->pieces, frozen->role);
    tensors_.back().layout = tensor.layout;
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
      {LoraSpec::kPrefix + module_of(table) + ending, tokens.values->shape, tokens.values});
  return tokens;
}

void AdaptedModel::allocate(Device& device, Precision precision, ParameterStore::Use use) {
  // Beside blocks, float32 adapters would be a fifth of all that decoding reads. The rows of a
  // table stay as they are, since what matters there is a small difference from the frozen ones.
  const auto is_table = [](const Parameter& p) {
    return p.role == Role::embedding || p.role == Role::head;
  };
  const bool narrows = use == ParameterStore::Use::inference && is_quantized(precision.matrices) &&
                       std::ranges::none_of(store().parameters(), is_table);
  store().allocate(device,
                   {precision.activations, narrows ? DType::bfloat16 : precision.activations}, use);
  const auto place = [&](Tokens& tokens) -> const TokenRows* {
    if (tokens.own.empty()) return nullptr;
    return &tokens.rows.emplace(tokens.values->value, tokens.table->value, tokens.own, classes());
  };
  adaptation_.embedding.rows = place(embedding_);
  adaptation_.head.rows = is_tied_ ? adaptation_.embedding.rows : place(head_);
}

void AdaptedModel::initialize(uint64_t seed, WeightArray& to) const {
  initialize_weights(store(), seed, to);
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

bool is_saved_table(const StoredTensor& tensor) {
  const Role role = tensor.parameter->role;
  return (role == Role::embedding || role == Role::head) && tensor.name.ends_with(".weight");
}

std::string module_of(const StoredTensor& tensor) {
  return tensor.name.substr(0, tensor.name.rfind('.'));
}

void AdaptedModel::adapt(const Parameter& weight, const std::vector<StoredTensor>& parts) {
  const int64_t inputs = weight.width();
  std::vector<int64_t> ranks;
  ranks.reserve(parts.size());
  for (const StoredTensor& part : parts)
    ranks.push_back(spec_.rules.rank_of(module_of(part), spec_.rank));
  const bool is_held = !weight.pieces.empty(), cuts_inputs = weight.columns.count() < inputs;
  const bool is_whole = weight.pieces.size() == 1 && weight.padded_shape == weight.shape;
  // Each rank has all of it, and finds a part of its gradient, unless they all do the same work.
  const Piece copy{.is_copy = !mesh().tensor.is_first(),
                   .sharers = is_whole ? Group() : mesh().tensor};
  const Cut shared = is_held ? Cut::of_rows({copy}) : Cut::nothing();
  // A starts with the deviation of peft's uniform noise, and B as zeros.
  const Parameter& down = store().declare(
      weight.name + ".lora_down", {std::reduce(ranks.begin(), ranks.end()), inputs},
      {.deviation = 1 / std::sqrt(3 * static_cast<float>(inputs))},
      cuts_inputs ? Cut::of_columns(weight.columns) : shared, 1, {.heights = ranks});
  Adapter& adapter = adapters_.emplace_back(
      Adapter{.down = &down.value,
              .dropout = {.rate = static_cast<float>(spec_.dropout),
                          .site = static_cast<uint32_t>(random_key(0, down.name))},
              .first_input = weight.columns.first,
              .all_inputs = inputs});
  for (const StoredTensor& part : parts) {
    const Range rows = part.rows();
    const Range own_rows = down.parts[adapter.parts.size()];
    const int64_t rank = own_rows.count();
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
    const float scale = spec_.rules.scale_of(module_of(part), spec_.rank, spec_.alpha);
    add_change(part, "",
               {{"", {rank, inputs}, &down, own_rows.first},
                {"", up.shape, &up, 0, layout_of_up(part, rank)},
                scale});
    adapter.parts.push_back({&up.value, first_output, scale});
  }
  adaptation_.low_rank[&weight.value] = &adapter;
}

// Each expert has its own A and B, on the rank that holds it. peft stores the Bs as
// [outputs, rank, experts].
void AdaptedModel::adapt_experts(const StoredTensor& stack, bool is_wrapped_again) {
  const Parameter& weight = *stack.parameter;
  const int64_t experts = weight.groups, inputs = weight.width();
  const int64_t outputs = weight.shape[0] / experts;
  const int64_t rank = spec_.rules.rank_of(stack.name, spec_.rank);
  std::vector<Piece> pieces = weight.pieces;
  for (Piece& piece : pieces)
    piece.rows = Range{piece.rows.first / outputs, piece.rows.end / outputs}.scaled(rank);
  const Parameter& down =
      store().declare(weight.name + ".lora_down", {experts * rank, inputs},
                      {.deviation = 1 / std::sqrt(3 * static_cast<float>(inputs))},
                      Cut::of_rows(pieces), 1, {.groups = experts});
  const Parameter& up = store().declare(weight.name + ".lora_up", {experts * outputs, rank}, {},
                                        Cut::of_rows(weight.pieces), 1, {.groups = experts});
  const auto start = [=, plain = layout_of_up(stack, 1).start](int64_t row) {
    return (plain ? plain(row) : row) % outputs * rank * experts + row / outputs;
  };
  const float scale = spec_.rules.scale_of(stack.name, spec_.rank, spec_.alpha);
  add_change(
      stack, is_wrapped_again ? ".base_layer" : "",
      {{"", down.shape, &down}, {"", {outputs, rank * experts}, &up, 0, {start, experts}}, scale});
  adaptation_.low_rank[&weight.value] =
      &adapters_.emplace_back(Adapter{.down = &down.value, .parts = {{&up.value, 0, scale}}});
}

void AdaptedModel::add_change(const StoredTensor& frozen, const std::string& module_ending,
                              Change change) {
  for (StoredTensor* factor : {&change.down, &change.up}) {
    const std::string ending =
        module_ending + (factor == &change.down ? ".lora_A.weight" : ".lora_B.weight");
    factor->name = LoraSpec::kPrefix + module_of(frozen) + ending;
    factor->aliases = {LoraSpec::kPrefix + module_of({frozen.aliases.at(0)}) + ending};
    tensors_.push_back(*factor);
  }
  changes_.emplace(frozen.name, std::move(change));
}

void drop_absent_targets(LoraSpec& spec, const LanguageModel& base) {
  const std::vector<StoredTensor> stored = base.stored_tensors();
  const auto is_absent = [&](const std::string& target) {
    // A tied head is a module with no tensor of its own.
    return target != LoraSpec::kHead &&
           std::ranges::none_of(
               stored, [&](const StoredTensor& tensor) { return names_tensor(target, tensor); });
  };
  if (!std::ranges::all_of(spec.targets, is_absent)) std::erase_if(spec.targets, is_absent);
}

std::unique_ptr<LanguageModel> with_adapters(std::unique_ptr<LanguageModel> base,
                                             const LoraSpec& spec) {
  if (spec.rank == 0) return base;
  return std::make_unique<AdaptedModel>(std::move(base), spec);
}

}  // namespace backspool
