// Which tensor of a checkpoint each of the decoder's parameters is.
#include "framework/checkpoints/tensor_finder.h"
#include "models/decoder.h"
#include "models/families/family.h"
#include "models/hugging_face.h"

namespace backspool {

std::vector<NamedTensor> named_tensors(const DecoderSpec& spec, const ParameterStore& store) {
  TensorNames names(store);
  spec.family->name_tensors(spec, names);
  return std::move(names.all);
}

std::vector<StoredTensor> stored_tensors(const DecoderSpec& spec, const ParameterStore& store) {
  std::vector<StoredTensor> tensors;
  for (NamedTensor& tensor : named_tensors(spec, store))
    tensors.push_back(std::move(tensor.stored));
  return tensors;
}

bool stores_own_head(const DecoderSpec& spec, const SafetensorsReader& files) {
  const auto model = make_decoder(spec);
  const std::vector<StoredTensor> tensors = model->stored_tensors();
  const TensorFinder finder(files, tensors);
  const SafetensorsReader::Entry* head = nullptr;
  for (const std::string& name : tensors.front().aliases) {
    if (head == nullptr && name.ends_with("lm_head.weight")) head = finder.find(name);
  }
  if (head == nullptr) return false;
  const SafetensorsReader::Entry& tokens = finder.entry_of(tensors.front());
  return head != &tokens && !head->equals(tokens);
}

}  // namespace backspool
