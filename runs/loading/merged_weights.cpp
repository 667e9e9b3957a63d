#include "runs/loading/merged_weights.h"

#include <algorithm>
#include <cmath>

#include "framework/backends/devices.h"
#include "framework/checkpoints/weights.h"
#include "framework/core/quantize.h"
#include "framework/core/reporting.h"
#include "framework/ops/ops.h"
#include "models/decoder.h"
#include "models/families/family.h"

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
    : source_(source),
      blocks_(blocks),
      spec_(source.spec),
      adapted_(with_adapters(make_decoder(source.spec), source.lora)) {
  check_weights(*adapted_, source);
  const auto add_readers = [&](const LanguageModel& model, const SafetensorsReader& files) {
    const std::vector<StoredTensor> all = model.stored_tensors();
    const TensorFinder finder(files, all);
    for (const StoredTensor& tensor : all) readers_.try_emplace(tensor.name, finder, tensor);
  };
  stored_type_ = check_tensors(adapted_->base(), *source.weights);
  add_readers(adapted_->base(), *source.weights);
  if (adapted_->is_adapted()) {
    add_readers(*adapted_, *source.adapter_weights);
    changes_ = static_cast<const AdaptedModel&>(*adapted_).changes();
  }
  const std::vector<StoredTensor> own = adapted_->stored_tensors();
  if (spec_.tie_embeddings && adapted_->is_adapted() && std::ranges::any_of(own, is_saved_table) &&
      !source.lora.rules.saves_tied_tables()) {
    spec_.tie_embeddings = false;
    const std::vector<StoredTensor> frozen = adapted_->base().stored_tensors();
    readers_.emplace(std::string(LoraSpec::kHead) + ".weight",
                     readers_.at(std::ranges::find_if(frozen, is_vocabulary)->name));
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
      if (tensors_[done].is_matrix() && !is_vocabulary(tensors_[done]))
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

std::vector<float> MergedWeights::unmerged(const StoredTensor& tensor, Range rows) const {
  check_stop();
  std::vector<float> values = readers_.at(tensor.name).floats(rows);
  const Parameter* p = tensor.parameter;
  if (!blocks_ || !tensor.is_matrix() || p->is_mxfp4) return values;
  const DType dtype = weight_type(*blocks_, p->width(), p->role != Role::matrix, stored_type_);
  if (p->stays_float && is_quantized(dtype)) return values;
  return rounded_to(dtype, std::move(values));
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

void MergedWeights::add_adapter(const StoredTensor& tensor, Range rows,
                                std::vector<float>& values) const {
  const int64_t width = tensor.width();
  if (const auto whole = readers_.find(LoraSpec::kPrefix + tensor.name); whole != readers_.end()) {
    values = whole->second.floats(rows);
    return;
  }
  const auto tokens = readers_.find(LoraSpec::kPrefix + module_of(tensor) +
                                    ".token_adapter.trainable_tokens_delta");
  if (tokens != readers_.end()) {
    const LoraSpec& lora = source_.lora;
    const auto& ids =
        tensor.parameter->role == Role::head ? lora.head_tokens : lora.embedding_tokens;
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      if (rows.contains(ids[i]))
        std::ranges::copy(tokens->second.floats({i, i + 1}),
                          &values[(ids[i] - rows.first) * width]);
    }
  }
  if (!is_adapted(tensor)) return;
  const AdaptedModel::Change& change = changes_.at(tensor.name);
  const auto factor = [&](const StoredTensor& of, Range some) {
    return Tensor::from_floats(open_device("cpu"), {some.count(), of.width()},
                               readers_.at(of.name).floats(some));
  };
  const int64_t outputs = tensor.height() / tensor.groups();
  for (int64_t group = rows.first / outputs; group * outputs < rows.end; ++group) {
    const Range one{group, group + 1}, own = one.scaled(outputs).within(rows);
    const std::vector<float> product =
        matmul(factor(change.up, own), factor(change.down, one.scaled(change.up.width())))
            .to_floats();
    float* changed = &values[(own.first - rows.first) * width];
    for (size_t i = 0; i < product.size(); ++i) changed[i] += change.scale * product[i];
  }
}

std::vector<Range> MergedWeights::bands_of(const StoredTensor& tensor) {
  const int64_t rows = tensor.height();
  const int64_t height = tensor.parameter != nullptr ? tensor.parameter->band_height() : rows;
  std::vector<Range> bands;
  for (int64_t first = 0; first < rows; first += height)
    bands.push_back({first, std::min(first + height, rows)});
  return bands;
}

}  // namespace backspool
