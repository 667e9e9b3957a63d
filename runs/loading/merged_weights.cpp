#include "runs/loading/merged_weights.h"

#include <algorithm>
#include <cmath>

#include "framework/backends/devices.h"
#include "framework/checkpoints/tensor_finder.h"
#include "framework/checkpoints/weights.h"
#include "framework/core/quantize.h"
#include "framework/core/reporting.h"
#include "framework/ops/ops.h"
#include "models/decoder.h"
#include "models/families/family.h"
#include "models/lora.h"

namespace backspool {
namespace {

double squared_distance(std::span<const float> a, std::span<const float> b) {
  double sum = 0;
  const float *x = a.data(), *y = b.data();
  const size_t count = a.size();
#pragma omp parallel for simd reduction(+ : sum)
  for (size_t i = 0; i < count; ++i) sum += static_cast<double>(x[i] - y[i]) * (x[i] - y[i]);
  return sum;
}

std::vector<float> rounded_to(DType dtype, std::vector<float> values) {
  const int64_t count = std::ssize(values);
  std::vector<char> bytes(bytes_of(dtype, count));
  if (is_quantized(dtype)) {
    quantize({values.data()}, {bytes.data(), dtype}, count);
    dequantize({bytes.data(), dtype}, {values.data()}, count);
  } else {
    convert_on_host({values.data()}, {bytes.data(), dtype}, count);
    convert_on_host({bytes.data(), dtype}, {values.data()}, count);
  }
  return values;
}

}  // namespace

MergedWeights::MergedWeights(const ModelSource& source, std::optional<DType> blocks)
    : source_(source), blocks_(blocks), spec_(source.spec) {
  const auto adapted = with_adapters(make_decoder(source.spec), source.lora);
  check_weights(*adapted, source);
  const auto find_entries = [&](const LanguageModel& model, const SafetensorsReader& files) {
    const std::vector<StoredTensor> all = model.stored_tensors();
    const TensorFinder finder(files, all);
    for (const StoredTensor& tensor : all) entries_[tensor.name] = &finder.entry_of(tensor);
  };
  stored_type_ = check_tensors(adapted->base(), *source.weights);
  find_entries(adapted->base(), *source.weights);
  if (adapted->is_adapted()) find_entries(*adapted, *source.adapter_weights);
  const std::vector<StoredTensor> own = adapted->stored_tensors();
  if (spec_.tie_embeddings && adapted->is_adapted() && std::ranges::any_of(own, is_saved_table) &&
      !source.lora.rules.saves_tied_tables()) {
    spec_.tie_embeddings = false;
    const std::vector<StoredTensor> frozen = adapted->base().stored_tensors();
    entries_[std::string(LoraSpec::kHead) + ".weight"] =
        entries_.at(std::ranges::find_if(frozen, is_vocabulary)->name);
  }
  model_ = make_decoder(spec_);
  tensors_ = model_->stored_tensors();
}

OtherParts MergedWeights::other_parts() const {
  if (!source_.adapter_weights) return {*model_, *source_.weights, true};
  for (const auto& [name, entry] : source_.adapter_weights->entries()) {
    if (is_of_another_part(*model_, name) && name.ends_with(".lora_B.weight") &&
        std::ranges::any_of(entry.floats(), [](float x) { return x != 0; }))
      refuse("{} also adapts {}, which is not of the text model; merge it with peft", source_.name,
             excerpt(name));
  }
  return {*model_, *source_.weights, true};
}

// An adapter's changes are often smaller than the gaps between a 16-bit type's numbers, and
// rounding then gives the base back.
DType MergedWeights::keeping_type() const {
  constexpr double kMostError = 0.03;  // Of rounding, as a share of the change; both are norms.
  if (source_.lora.rank == 0 || stored_type_ == DType::float32) return stored_type_;
  std::map<DType, double> errors = {{stored_type_, 0}};
  // Other programs compute in the type that a model is stored in.
  const DType finer = spec_.family->overflows_float16 ? stored_type_ : DType::float16;
  errors[finer] = 0;
  double change = 0;
  Progress progress("measuring", "tensors", std::ssize(tensors_));
  for (int64_t done = 0; done < std::ssize(tensors_); progress.update(++done)) {
    for (const Range band : bands_of(tensors_[done])) {
      const std::vector<float> before = unmerged(tensors_[done], band);
      std::vector<float> merged = before, rounded(before.size());
      add_adapter(tensors_[done], band, merged);
      // A few trained tokens move far, and would hide how little the matrices do.
      if (tensors_[done].shape.rank() == 2 && !is_vocabulary(tensors_[done]))
        change += squared_distance(merged, before);
      std::vector<uint16_t> narrow(merged.size());
      for (auto& [dtype, error] : errors) {
        convert_on_host({merged.data()}, {narrow.data(), dtype}, std::ssize(merged));
        convert_on_host({narrow.data(), dtype}, {rounded.data()}, std::ssize(merged));
        error += squared_distance(merged, rounded);  // Infinite, past the type's range.
      }
    }
  }
  for (const DType dtype : {stored_type_, finer}) {
    if (errors[dtype] <= kMostError * kMostError * change) return dtype;
  }
  return DType::float32;
}

std::vector<float> MergedWeights::stored(const StoredTensor& tensor, Range rows) const {
  check_stop();
  const Range elements = rows.scaled(tensor.shape.count() / tensor.shape[0]);
  return entries_.at(tensor.name)->floats(elements.first, elements.count());
}

std::vector<float> MergedWeights::unmerged(const StoredTensor& tensor, Range rows) const {
  const Parameter* p = tensor.parameter;
  if (!blocks_ || p == nullptr || tensor.shape.rank() != 2) return stored(tensor, rows);
  const DType dtype = weight_type(*blocks_, p->width(), p->role != Role::matrix, stored_type_);
  if (p->stays_float && is_quantized(dtype)) return stored(tensor, rows);
  if (!tensor.transposed || !is_quantized(dtype)) return rounded_to(dtype, stored(tensor, rows));
  // A block is then a part of a column.
  const Range whole{rows.first / kBlockWidth * kBlockWidth, round_up(rows.end, kBlockWidth)};
  const int64_t width = tensor.shape[1];
  const std::vector<float> values =
      transposed(rounded_to(dtype, transposed(stored(tensor, whole), whole.count())), width);
  const Range wanted = rows.shifted(-whole.first).scaled(width);
  return {values.begin() + wanted.first, values.begin() + wanted.end};
}

std::vector<float> MergedWeights::read(const StoredTensor& tensor, Range rows, DType dtype) const {
  std::vector<float> values = unmerged(tensor, rows);
  add_adapter(tensor, rows, values);
  const float limit = largest_weight(dtype);
  if (!std::ranges::all_of(values, [&](float x) { return std::abs(x) <= limit; })) {
    refuse("{} of {} is not finite in {}; the weights are damaged, or need a wider --weights",
           tensor.name, source_.name, name_of(dtype));
  }
  return values;
}

/// The change is B A for a matrix whose rows are its outputs, and otherwise the transpose of that.
void MergedWeights::add_adapter(const StoredTensor& tensor, Range rows,
                                std::vector<float>& values) const {
  const LoraSpec& lora = source_.lora;
  if (const auto whole = entries_.find(LoraSpec::kPrefix + tensor.name); whole != entries_.end()) {
    const Range elements = rows.scaled(tensor.shape.count() / tensor.shape[0]);
    values = whole->second->floats(elements.first, elements.count());
    return;
  }
  const std::string module = LoraSpec::kPrefix + module_of(tensor);
  if (const auto found = entries_.find(module + ".token_adapter.trainable_tokens_delta");
      found != entries_.end()) {
    const auto& ids =
        tensor.parameter->role == Role::head ? lora.head_tokens : lora.embedding_tokens;
    const int64_t width = tensor.shape[1];
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      if (!rows.contains(ids[i])) continue;
      std::ranges::copy(found->second->floats(i * width, width),
                        &values[(ids[i] - rows.first) * width]);
    }
  }
  if (tensor.shape.rank() != 2 || !entries_.contains(module + ".lora_A.weight")) return;
  Device& cpu = open_device("cpu");
  const auto factor = [&](const char* ending) {
    const SafetensorsReader::Entry& entry = *entries_.at(module + ending);
    const int64_t height = entry.sizes[0], width = entry.sizes[1];
    return tensor.transposed
               ? Tensor::from_floats(cpu, {width, height}, transposed(entry.floats(), height))
               : Tensor::from_floats(cpu, {height, width}, entry.floats());
  };
  Tensor left = factor(".lora_B.weight"), right = factor(".lora_A.weight");
  if (tensor.transposed) std::swap(left, right);
  const std::vector<float> change =
      matmul(left.view_rows(rows.first, rows.count()), right).to_floats();
  const float weight = lora.rules.scale_of(module_of(tensor), lora.rank, lora.alpha);
  for (size_t i = 0; i < values.size(); ++i) values[i] += weight * change[i];
}

std::vector<Range> MergedWeights::bands_of(const StoredTensor& tensor) {
  constexpr int64_t kAtOnce = 1 << 21;
  const int64_t rows = tensor.shape[0];
  const int64_t height = std::max<int64_t>(kAtOnce / (tensor.shape.count() / rows), 1);
  std::vector<Range> bands;
  for (int64_t first = 0; first < rows; first += height)
    bands.push_back({first, std::min(first + height, rows)});
  return bands;
}

}  // namespace backspool
