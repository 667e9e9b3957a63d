#include "framework/checkpoints/weights.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "framework/checkpoints/quantized_array.h"
#include "framework/checkpoints/tensor_io.h"
#include "framework/core/error.h"
#include "framework/core/reporting.h"

namespace backspool {
namespace {

using Entry = SafetensorsReader::Entry;

/// This rank's patches of a tensor, with their rows counted from its first.
void for_each_patch(const StoredTensor& tensor, Range elements,
                    const std::function<void(const Patch&)>& body) {
  tensor.parameter->for_each_patch(tensor.rows(), elements, [&](Patch patch) {
    patch.rows = patch.rows.shifted(-tensor.first_row);
    body(patch);
  });
}

void note_unused(const LanguageModel& model, const SafetensorsReader& files,
                 std::map<std::string, const Entry*> unused) {
  std::erase_if(unused,
                [&](const auto& tensor) { return is_of_another_part(model, tensor.first); });
  if (unused.empty()) return;
  note_once(fmt::format("note: the config.json of {} has no place for its tensor {}{}",
                        files.folder().string(), excerpt(unused.begin()->first),
                        unused.size() > 1 ? fmt::format(" and {} more", unused.size() - 1) : ""));
}

}  // namespace

float largest_weight(DType dtype) {
  switch (dtype) {
    case DType::float16:
    case DType::q8_0:  // A block's scale is a float16.
    case DType::q4_0:
      return 65504;
    case DType::float32:  // It must still be finite when a later run rounds it to bfloat16.
    case DType::bfloat16:
    case DType::mxfp4:
      return 3.38e38F;
    case DType::int32:
    case DType::float8_e4m3:
    case DType::float8_e5m2:
      break;
  }
  fail("largest_weight: weights cannot be {}", name_of(dtype));
}

DType check_tensors(const LanguageModel& model, const SafetensorsReader& files) {
  std::set<DType> types;
  const std::vector<StoredTensor> tensors = model.stored_tensors();
  const TensorFinder finder(files, tensors);
  for (const StoredTensor& tensor : tensors) {
    for (const Entry* entry : TensorReader(finder, tensor).entries()) {
      const DType dtype = entry->dtype();
      if (tensor.is_matrix()) types.insert(dtype);
      if (tensor.parameter == nullptr &&
          std::ranges::any_of(entry->floats(), [](float x) { return x != 0; })) {
        refuse("{}: {} is not zero; remove backspool_bias from config.json", entry->path.string(),
               tensor.name);
      }
    }
  }
  note_unused(model, files, finder.unused(tensors));
  return types.size() == 1 ? *types.begin() : DType::float32;
}

void load_tensors(const LanguageModel& model, const SafetensorsReader& files, WeightArray& to) {
  std::vector<float> room;
  const std::vector<StoredTensor> tensors = model.stored_tensors();
  const TensorFinder finder(files, tensors);
  for (const StoredTensor& tensor : tensors) {
    if (tensor.parameter == nullptr || !to.covers(*tensor.parameter)) continue;
    const TensorReader reader(finder, tensor);
    const int group = tensor.parameter->group;
    for_each_patch(tensor, to.held[group], [&](const Patch& patch) {
      to.write(group, patch.offset, reader.read(patch.rows, patch.columns, room), patch.count());
    });
  }
}

void save_tensors(const LanguageModel& model, const WeightArray& from, const fs::path& folder,
                  const std::string& stem, std::optional<DType> one_type,
                  const OtherParts& others) {
  std::vector<StoredTensor> tensors = model.stored_tensors();
  for (StoredTensor& tensor : tensors) tensor.name = others.name_of(tensor);
  std::erase_if(tensors, [&](const StoredTensor& tensor) {
    return tensor.parameter != nullptr && !from.covers(*tensor.parameter);
  });
  std::map<std::string, SafetensorsWriter::Declaration> declared;
  for (const StoredTensor& tensor : tensors) {
    const DType state = tensor.is_matrix() ? model.store().precision().state : DType::float32;
    declared[tensor.name] = {tensor.shape, one_type.value_or(state)};
  }
  const SafetensorsWriter writer(folder, stem, declared, others.tensors());
  if (model.mesh().world.is_first()) writer.write_headers();

  std::vector<float> values;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.parameter == nullptr) continue;
    const int group = tensor.parameter->group;
    const DType dtype = declared[tensor.name].dtype;
    const float limit = largest_weight(dtype);
    for_each_patch(tensor, model.store().share_of(group), [&](const Patch& patch) {
      if (patch.piece.is_copy) return;
      values.resize(patch.count());
      from.read(group, patch.offset, values.data(), patch.count());
      if (!std::ranges::all_of(values, [&](float x) { return std::abs(x) <= limit; })) {
        throw Diverged(fmt::format("{} is not finite in {}, so it was not saved", tensor.name,
                                   name_of(dtype)));
      }
      write_rectangle(writer, tensor.name, tensor, patch.rows, patch.columns, values, dtype);
    });
  }
  writer.sync();
}

std::unique_ptr<WeightArray> weights_of(const ParameterStore& store) {
  if (store.holds_blocks()) return std::make_unique<QuantizedArray>(store);
  return std::make_unique<TensorArray>(store);
}

void load_for_inference(LanguageModel& model, const SafetensorsReader& files, Device& device,
                        DType arithmetic, std::optional<DType> weights) {
  const Precision precision =
      Precision::choose(device.info(), arithmetic, check_tensors(model, files), weights);
  model.store().allocate(device, precision, ParameterStore::Use::inference);
  load_tensors(model, files, *weights_of(model.store()));
  model.store().settle();
}

}  // namespace backspool
