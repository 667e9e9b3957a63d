#include "models/families/tensor_names.h"

#include <fmt/format.h>

namespace backspool {

TensorNames::TensorNames(const ParameterStore& store) {
  for (const Parameter& p : store.parameters()) parameters_[p.name] = &p;
}

void TensorNames::vocabulary(const std::string& theirs) {
  const std::string head_name = "lm_head.weight";
  add({"", theirs, {"token_embd"}}, find("tokens", ""), ".weight");
  if (const Parameter* head = find("head", "")) {
    add({"", "lm_head", {"output"}}, head, ".weight").name = head_name;
  } else {
    all.back().stored.aliases.push_back(head_name);
  }
  if (!older_head_prefix.empty())
    all.back().stored.aliases.push_back(older_head_prefix + head_name);
}

void TensorNames::positions(const std::string& theirs) {
  add({"", theirs, {"position_embd"}}, find("places", ""), ".weight");
}

void TensorNames::enter_layer(const std::string& theirs, int64_t index) {
  our_layer_ = fmt::format("blocks.{}.", index);
  their_layer_ = fmt::format("{}.{}.", theirs, index);
  gguf_layer_ = fmt::format("blk.{}.", index);
}

void TensorNames::leave_layers() { our_layer_ = their_layer_ = gguf_layer_ = ""; }

void TensorNames::norm(const Names& names) {
  const Parameter* gain = find(names.ours, ".gain");
  if (gain == nullptr) return;
  add(names, gain, ".weight");
  add_bias(names, gain->shape[0], Range::everything());
}

void TensorNames::linear(const Names& names, Range rows,
                         const std::function<int64_t(int64_t)>& place) {
  const Parameter* weight = find(names.ours, ".weight");
  if (weight == nullptr) return;
  StoredTensor& stored = add(names, weight, ".weight", rows);
  const int64_t outputs = stored.shape[0];
  stored.is_linear = true;
  if (is_conv1d) {
    stored.shape = {stored.width(), outputs};
    stored.layout = FileLayout::transposed(outputs, stored.width());
  }
  if (place) stored.layout = FileLayout::of_rows(place, stored.width());
  add_bias(names, outputs, rows);
  if (place && !all.back().stored.is_matrix()) all.back().stored.layout = {place};
}

StoredTensor* TensorNames::tensor(const Names& names) {
  const Parameter* parameter = find(names.ours, "");
  return parameter != nullptr ? &add(names, parameter, "") : nullptr;
}

void TensorNames::leftover(const std::string& theirs) {
  for (const char* ending : {".weight", ".bias"})
    all.back().stored.leftovers.push_back(prefix + their_layer_ + theirs + ending);
}

const Parameter* TensorNames::find(const std::string& ours, const char* ending) const {
  const auto found = parameters_.find(our_layer_ + ours + ending);
  return found != parameters_.end() ? found->second : nullptr;
}

StoredTensor& TensorNames::add(const Names& names, const Parameter* parameter, const char* ending,
                               Range rows) {
  const std::string bare = their_layer_ + names.theirs + ending;
  NamedTensor& tensor = all.emplace_back();
  for (const std::string& name : names.gguf) tensor.gguf.push_back(gguf_layer_ + name + ending);
  StoredTensor& stored = tensor.stored;
  stored = {.name = prefix + bare, .parameter = parameter, .aliases = {bare}};
  if (!older_prefix.empty()) stored.aliases.insert(stored.aliases.begin(), older_prefix + bare);
  if (parameter == nullptr) return stored;
  const bool is_whole = rows == Range::everything();
  stored.shape = is_whole ? parameter->shape : parameter->shape.with(0, rows.count());
  stored.first_row = is_whole ? 0 : rows.first;
  return stored;
}

void TensorNames::add_bias(const Names& names, int64_t outputs, Range rows) {
  const Parameter* bias = find(names.ours, ".bias");
  if (bias != nullptr || is_conv1d) add(names, bias, ".bias", rows).shape = {outputs};
}

}  // namespace backspool
