#include "framework/checkpoints/other_parts.h"

#include "framework/checkpoints/tensor_finder.h"

namespace backspool {
namespace {

/// The saved config.json has no `quantization_config`, so a matrix in FP8 is widened.
SafetensorsWriter::Verbatim copy_of(const std::string& name, const SafetensorsReader::Entry& entry,
                                    bool needs_bytes) {
  const int64_t size = std::ssize(entry.bytes);
  if (entry.scales == nullptr)
    return {name, entry.type, entry.sizes, size, std::string(needs_bytes ? entry.bytes : "")};
  std::string bytes(needs_bytes ? 2 * size : 0, 0);
  if (needs_bytes) convert_on_host({entry.floats().data()}, {bytes.data(), DType::bfloat16}, size);
  return {name, "BF16", entry.sizes, 2 * size, bytes};
}

}  // namespace

bool is_of_another_part(const LanguageModel& model, const std::string& name) {
  if (name.starts_with("mtp.")) return true;  // A layer that predicts further tokens.
  return !model.text_module().empty() && name.find(model.text_module()) == std::string::npos &&
         !name.ends_with("lm_head.weight");
}

OtherParts::OtherParts(const LanguageModel& model, const SafetensorsReader& files,
                       bool needs_bytes) {
  const std::vector<StoredTensor> own = model.stored_tensors();
  const TensorFinder finder(files, own);
  for (const auto& [name, entry] : finder.unused(own)) {
    if (!is_of_another_part(model, name)) continue;
    tensors_.push_back(copy_of(name, *entry, needs_bytes));
    entry->file->release_pages();
  }
  if (model.text_module().empty()) return;
  for (const StoredTensor& tensor : own) {
    for (const std::string& alias : tensor.aliases) {
      if (alias.starts_with(model.text_module()) && finder.find(alias) != nullptr)
        names_.emplace(tensor.name, alias);
    }
  }
}

int64_t OtherParts::bytes() const {
  int64_t total = 0;
  for (const SafetensorsWriter::Verbatim& tensor : tensors_) total += tensor.byte_count;
  return total;
}

const std::string& OtherParts::name_of(const StoredTensor& tensor) const {
  const auto found = names_.find(tensor.name);
  return found != names_.end() ? found->second : tensor.name;
}

}  // namespace backspool
