#include "framework/checkpoints/tensor_finder.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "framework/core/error.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

std::string unwrapped(const std::string& name) {
  std::string dotted = "." + name;
  for (const char* part :
       {"._orig_mod.", "._fsdp_wrapped_module.", "._checkpoint_wrapped_module.", ".module."}) {
    dotted = replaced(dotted, part, ".");
  }
  return dotted.substr(1);
}

std::vector<std::string> names_of(const StoredTensor& tensor) {
  std::vector<std::string> names = {tensor.name};
  names.insert(names.end(), tensor.aliases.begin(), tensor.aliases.end());
  return names;
}

/// Older versions of transformers saved these constants among the weights.
bool is_constant(std::string_view name) {
  return name.ends_with(".inv_freq") || name.ends_with(".attn.bias") ||
         name.ends_with(".attn.masked_bias");
}

}  // namespace

TensorFinder::TensorFinder(const SafetensorsReader& files, std::span<const StoredTensor> tensors)
    : folder_(files.folder()) {
  for (const auto& [name, entry] : files.entries()) {
    const std::string plain = unwrapped(name);
    if (plain == name || !entries_.contains(plain)) entries_[plain] = &entry;
  }
  prefix_ = prefix_before(tensors.back());
}

std::string TensorFinder::prefix_before(const StoredTensor& tensor) const {
  const std::vector<std::string> names = names_of(tensor);
  if (std::ranges::any_of(names, [&](const auto& name) { return entries_.contains(name); }))
    return "";
  for (const std::string& name : names) {
    std::vector<std::string> prefixes;
    for (const auto& [stored, entry] : entries_) {
      if (stored.ends_with("." + name))
        prefixes.push_back(stored.substr(0, stored.size() - name.size()));
    }
    if (prefixes.size() == 1) return prefixes[0];
    if (prefixes.empty()) continue;
    refuse("{} holds several models, under {} and {}; save one of them by itself", folder_.string(),
           excerpt(prefixes[0]), excerpt(prefixes[1]));
  }
  return "";
}

const TensorFinder::Entry* TensorFinder::find(const std::string& name) const {
  for (const std::string& key : {prefix_ + name, name}) {
    if (const auto found = entries_.find(key); found != entries_.end()) return found->second;
  }
  return nullptr;
}

std::vector<StoredTensor> TensorFinder::parts_of(const StoredTensor& tensor) const {
  const auto is_here = [&](const StoredTensor& one) {
    return std::ranges::any_of(names_of(one), [&](auto& name) { return find(name) != nullptr; });
  };
  if (!tensor.other_form || is_here(tensor)) return {tensor};
  std::vector<StoredTensor> parts = tensor.other_form();
  return std::ranges::any_of(parts, is_here) ? parts : std::vector{tensor};
}

const TensorFinder::Entry& TensorFinder::entry_of(const StoredTensor& tensor) const {
  for (const std::string& name : names_of(tensor)) {
    const Entry* entry = find(name);
    if (entry == nullptr) continue;
    bool fits = std::ssize(entry->sizes) == tensor.shape.rank();
    for (int axis = 0; fits && axis < tensor.shape.rank(); ++axis)
      fits = entry->sizes[axis] == tensor.shape[axis];
    if (fits) return *entry;
    refuse("{}: {} is [{}], but config.json makes it {}", entry->path.string(), name,
           fmt::join(entry->sizes, ", "), tensor.shape);
  }
  refuse("{} has no tensor {}; its config.json does not fit its weights", folder_.string(),
         tensor.name);
}

std::map<std::string, const TensorFinder::Entry*> TensorFinder::unused(
    std::span<const StoredTensor> tensors) const {
  std::set<const Entry*> used;
  for (const StoredTensor& tensor : tensors) {
    for (const StoredTensor& part : parts_of(tensor)) {
      for (const std::string& name : names_of(part)) used.insert(find(name));
    }
    for (const std::string& name : tensor.leftovers) used.insert(find(name));
  }
  for (const auto& [name, entry] : entries_) used.insert(entry->scales);
  std::map<std::string, const Entry*> rest;
  for (const auto& [name, entry] : entries_) {
    if (!used.contains(entry) && !is_constant(name)) rest[name] = entry;
  }
  return rest;
}

}  // namespace backspool
