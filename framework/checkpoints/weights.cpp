#include "framework/checkpoints/weights.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "framework/checkpoints/quantized_array.h"
#include "framework/checkpoints/tensor_finder.h"
#include "framework/core/error.h"
#include "framework/core/reporting.h"

namespace backspool {
namespace {

using Entry = SafetensorsReader::Entry;

/// This rank's patches of a tensor, with their rows and columns as the file has them.
void for_each_patch(const StoredTensor& tensor, Range elements,
                    const std::function<void(const Patch&)>& body) {
  const Range rows = Range{0, tensor.shape[tensor.transposed ? 1 : 0]}.shifted(tensor.first_row);
  tensor.parameter->for_each_patch(rows, elements, [&](Patch patch) {
    patch.rows = patch.rows.shifted(-tensor.first_row);
    if (tensor.transposed) std::swap(patch.rows, patch.columns);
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

std::vector<float> transposed(const std::vector<float>& values, int64_t rows) {
  constexpr int64_t kBand = 16;
  const int64_t columns = std::ssize(values) / rows;
  std::vector<float> result(values.size());
  for (int64_t first = 0; first < rows; first += kBand) {
    for (int64_t c = 0; c < columns; ++c) {
      for (int64_t r = first; r < std::min(first + kBand, rows); ++r)
        result[c * rows + r] = values[r * columns + c];
    }
  }
  return result;
}

float largest_weight(DType dtype) {
  switch (dtype) {
    case DType::float16:
    case DType::q8_0:  // A block's scale is a float16.
    case DType::q4_0:
      return 65504;
    case DType::float32:  // It must still be finite when a later run rounds it to bfloat16.
    case DType::bfloat16:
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
    const Entry& entry = finder.entry_of(tensor);
    if (const DType dtype = entry.dtype(); tensor.shape.rank() == 2) types.insert(dtype);
    if (tensor.parameter == nullptr &&
        std::ranges::any_of(entry.floats(), [](float x) { return x != 0; })) {
      refuse("{}: {} is not zero; remove backspool_bias from config.json", entry.path.string(),
             tensor.name);
    }
  }
  note_unused(model, files, finder.unused(tensors));
  return types.size() == 1 ? *types.begin() : DType::float32;
}

void load_tensors(const LanguageModel& model, const SafetensorsReader& files, WeightArray& to) {
  std::vector<float> gathered, values;
  const std::vector<StoredTensor> tensors = model.stored_tensors();
  const TensorFinder finder(files, tensors);
  for (const StoredTensor& tensor : tensors) {
    if (tensor.parameter == nullptr || !to.covers(*tensor.parameter)) continue;
    const Entry& entry = finder.entry_of(tensor);
    const int group = tensor.parameter->group;
    const DType dtype = entry.scales != nullptr ? DType::float32 : entry.dtype();
    const int64_t size = size_of(dtype);
    for_each_patch(tensor, to.held[group], [&](const Patch& patch) {
      gathered.resize(patch.count());
      patch.for_each_run(tensor.shape.count() / tensor.shape[0],
                         [&](int64_t at, int64_t index, int64_t count) {
                           if (entry.scales != nullptr) {
                             std::ranges::copy(entry.floats(index, count), &gathered[at]);
                           } else {
                             entry.bytes.copy(reinterpret_cast<char*>(gathered.data()) + at * size,
                                              count * size, index * size);
                           }
                         });
      entry.file->release_pages();
      In from{gathered.data(), dtype};
      if (tensor.transposed) {
        values.resize(patch.count());
        convert_on_host(from, {values.data()}, patch.count());
        values = transposed(values, patch.rows.count());
        from = {values.data()};
      }
      to.write(group, patch.offset, from, patch.count());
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
    const DType state = tensor.shape.rank() > 1 ? model.store().precision().state : DType::float32;
    declared[tensor.name] = {tensor.shape, one_type.value_or(state)};
  }
  const SafetensorsWriter writer(folder, stem, declared, others.tensors());
  if (model.mesh().world.is_first()) writer.write_headers();

  std::vector<float> values, narrow;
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
      if (tensor.transposed) values = transposed(values, patch.columns.count());
      if (dtype != DType::float32) {
        narrow.resize(values.size());
        convert_on_host({values.data()}, {narrow.data(), dtype}, patch.count());
        values.swap(narrow);
      }
      patch.for_each_run(
          tensor.shape.count() / tensor.shape[0], [&](int64_t at, int64_t index, int64_t count) {
            writer.write(tensor.name, index,
                         reinterpret_cast<char*>(values.data()) + at * size_of(dtype), count);
          });
    });
  }
  writer.sync();
}

std::unique_ptr<WeightArray> weights_of(const ParameterStore& store) {
  if (is_quantized(store.precision().matrices)) return std::make_unique<QuantizedArray>(store);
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
