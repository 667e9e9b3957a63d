#include "framework/engine/weights.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "framework/core/error.h"

namespace backspool {
namespace {

constexpr int64_t kChunk = 1 << 20;

using Entry = SafetensorsReader::Entry;

const Entry& entry_of(const StoredTensor& tensor, const SafetensorsReader& files) {
  auto found = files.entries().find(tensor.name);
  for (const std::string& alias : tensor.aliases) {
    if (found == files.entries().end()) found = files.entries().find(alias);
  }
  if (found == files.entries().end()) {
    refuse("{} has no tensor {}; its config.json does not fit its weights", files.folder().string(),
           tensor.name);
  }
  const Entry& entry = found->second;
  bool fits = std::ssize(entry.sizes) == tensor.shape.rank();
  for (int axis = 0; fits && axis < tensor.shape.rank(); ++axis)
    fits = entry.sizes[axis] == tensor.shape[axis];
  if (!fits) {
    refuse("{}: {} is [{}], but config.json makes it {}", entry.path.string(), found->first,
           fmt::join(entry.sizes, ", "), tensor.shape);
  }
  return entry;
}

std::vector<float> widened(const Entry& entry) {
  const std::string aligned(entry.bytes);
  std::vector<float> values(aligned.size() / size_of(entry.dtype()));
  convert_on_host({aligned.data(), entry.dtype()}, {values.data()}, std::ssize(values));
  return values;
}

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

}  // namespace

DType check_tensors(const LanguageModel& model, const SafetensorsReader& files) {
  std::set<DType> types;
  for (const StoredTensor& tensor : model.stored_tensors()) {
    const Entry& entry = entry_of(tensor, files);
    if (const DType dtype = entry.dtype(); tensor.shape.rank() == 2) types.insert(dtype);
    if (tensor.parameter == nullptr &&
        std::ranges::any_of(widened(entry), [](float x) { return x != 0; })) {
      refuse("{}: {} is not zero; remove backspool_bias from config.json", entry.path.string(),
             tensor.name);
    }
  }
  return types.size() == 1 ? *types.begin() : DType::float32;
}

void load_tensors(const LanguageModel& model, const SafetensorsReader& files, WeightArray& to) {
  for (const StoredTensor& tensor : model.stored_tensors()) {
    if (tensor.parameter == nullptr) continue;
    const Entry& entry = entry_of(tensor, files);
    const int64_t count = tensor.shape.count(), offset = tensor.parameter->offset + tensor.offset;
    if (tensor.transposed) {
      to.write(tensor.parameter->group, offset,
               {transposed(widened(entry), tensor.shape[0]).data()}, count);
      entry.file->release_pages();
      continue;
    }
    for (int64_t first = 0; first < count; first += kChunk) {
      const In from{entry.bytes.data() + first * size_of(entry.dtype()), entry.dtype()};
      to.write(tensor.parameter->group, offset + first, from, std::min(kChunk, count - first));
      entry.file->release_pages();
    }
  }
}

void save_tensors(const LanguageModel& model, const WeightArray& from, const fs::path& folder,
                  const std::string& stem, DType dtype) {
  const std::vector<StoredTensor> tensors = model.stored_tensors();
  std::map<std::string, Shape> shapes;
  for (const StoredTensor& tensor : tensors) shapes[tensor.name] = tensor.shape;
  const SafetensorsWriter writer(folder, stem, shapes, dtype);
  writer.write_headers();
  const float limit = dtype == DType::float16 ? 65504 : 3.38e38F;
  std::vector<float> values, narrow;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.parameter == nullptr) continue;
    const int64_t count = tensor.shape.count(), step = tensor.transposed ? count : kChunk;
    for (int64_t first = 0; first < count; first += step) {
      values.resize(std::min(step, count - first));
      from.read(tensor.parameter->group, tensor.parameter->offset + tensor.offset + first,
                values.data(), std::ssize(values));
      if (!std::ranges::all_of(values, [&](float x) { return std::abs(x) <= limit; })) {
        throw Diverged(fmt::format("{} is not finite in {}, so it was not saved", tensor.name,
                                   name_of(dtype)));
      }
      if (tensor.transposed) values = transposed(values, tensor.shape[1]);
      if (dtype != DType::float32) {
        narrow.resize(values.size());
        convert_on_host({values.data()}, {narrow.data(), dtype}, std::ssize(values));
        values.swap(narrow);
      }
      writer.write(tensor.name, first, values.data(), std::ssize(values));
    }
  }
  writer.sync();
}

void load_for_inference(LanguageModel& model, const fs::path& folder, Device& device,
                        DType arithmetic) {
  const SafetensorsReader files(folder, "model");
  const Precision precision =
      Precision::choose(device.info(), arithmetic, check_tensors(model, files));
  model.store().allocate(device, precision, ParameterStore::Use::inference);
  TensorArray weights(model.store());
  load_tensors(model, files, weights);
  model.store().publish_master();
}

}  // namespace backspool
