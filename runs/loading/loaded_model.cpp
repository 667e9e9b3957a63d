#include <algorithm>
#include <cmath>

#include "framework/checkpoints/tensor_finder.h"
#include "framework/checkpoints/weights.h"
#include "framework/core/reporting.h"
#include "models/adapter_mix.h"
#include "models/decoder.h"
#include "runs/loading/model_source.h"

namespace backspool {
namespace {

/// The blocks that the adapters were trained on, if they were.
std::string usual_weights(const std::vector<const ModelSource*>& sources) {
  const ModelSource* first = nullptr;
  for (const ModelSource* source : sources) {
    if (source->lora.rank == 0) continue;
    if (first == nullptr) first = source;
    if (source->trained_weights == first->trained_weights) continue;
    refuse("{} and {} were trained on different types of their base; choose one with --weights",
           first->name, source->name);
  }
  if (first == nullptr || first->trained_weights.empty()) return "";
  note_once(fmt::format("note: the base is held in {}, as when {} was trained",
                        first->trained_weights, first->name));
  return first->trained_weights;
}

void load_base(LanguageModel& base, const ModelSource& source, const Runtime& runtime,
               Device& device, bool prefers_speed) {
  load_for_inference(base, *source.weights, device,
                     runtime.arithmetic(device.info(), prefers_speed), runtime.weight_type());
  runtime.rounds_as_training ? base.store().freeze() : base.store().interleave();
}

void allocate_over_base(LanguageModel& model) {
  const ParameterStore& base = model.base().store();
  model.allocate(base.device(), base.precision(), ParameterStore::Use::inference);
}

void load_adapter(LanguageModel& model, const ModelSource& source) {
  // Beside adapters with more tokens, its own tables get rows that nothing reads.
  const std::vector<StoredTensor> tensors = model.stored_tensors();
  const TensorFinder finder(*source.adapter_weights, tensors);
  for (const StoredTensor& tensor : tensors) {
    const SafetensorsReader::Entry* entry = finder.find(tensor.name);
    if (entry == nullptr || entry->sizes[0] == tensor.shape[0]) continue;
    std::const_pointer_cast<SafetensorsReader>(source.adapter_weights)
        ->grow(*entry, tensor.shape[0]);
  }
  allocate_over_base(model);
  TensorArray weights(model.store());
  load_tensors(model, *source.adapter_weights, weights);
}

/// In a mix, other adapters' rows multiply its weights by zero, which does not get rid of a NaN.
void check_finite(const ModelSource& source) {
  constexpr int64_t kAtOnce = 1 << 20;
  const float limit = largest_weight(DType::bfloat16);
  for (const auto& [name, entry] : source.adapter_weights->entries()) {
    const int64_t count = std::ssize(entry.bytes) / size_of(entry.dtype());
    for (int64_t first = 0; first < count; first += kAtOnce) {
      const std::vector<float> values = entry.floats(first, kAtOnce);
      if (!std::ranges::all_of(values, [&](float x) { return std::abs(x) <= limit; }))
        refuse("{} of {} is not finite; the adapter is damaged", excerpt(name), source.name);
    }
  }
}

std::unique_ptr<LanguageModel> load_mix(const std::vector<const ModelSource*>& sources,
                                        const Runtime& runtime, Device& device,
                                        bool prefers_speed) {
  int64_t vocab_size = 0;
  for (const ModelSource* source : sources) {
    if (source->lora.rank > 0) check_finite(*source);
    vocab_size = std::max(vocab_size, source->spec.vocab_size);
  }
  const ModelSource widest = sources[0]->with_vocabulary(vocab_size);
  auto mix =
      std::make_unique<AdapterMix>(make_decoder(widest.spec, runtime.inference_mesh(widest.spec)));
  load_base(mix->base(), widest, runtime, device, prefers_speed);
  for (const ModelSource* source : sources) {
    if (LanguageModel* adapted = mix->add(source->lora, source->spec.vocab_size))
      load_adapter(*adapted, *source);
  }
  allocate_over_base(*mix);
  return mix;
}

}  // namespace

LoadedModel::LoadedModel(ModelSource from, Runtime where, bool prefers_speed,
                         std::vector<ModelSource> beside)
    : source(std::move(from)), adapters(std::move(beside)), runtime(std::move(where)) {
  const ComputeScope compute(runtime);
  Device& device = compute.announced();
  runtime.device = device.info().id;
  require(source.weights != nullptr, "LoadedModel: {} was opened without weights", source.name);
  std::vector<const ModelSource*> all = {&source};
  for (const ModelSource& adapter : adapters) all.push_back(&adapter);
  for (const ModelSource* one : all) {
    if (one->lora.rank > 0) check_weights(*with_adapters(make_decoder(one->spec), one->lora), *one);
  }
  if (runtime.weights.empty()) runtime.weights = usual_weights(all);
  stamp = source.stamp();
  if (adapters.empty()) {
    network =
        with_adapters(make_decoder(source.spec, runtime.inference_mesh(source.spec)), source.lora);
    load_base(network->base(), source, runtime, device, prefers_speed);
    if (network->is_adapted()) load_adapter(*network, source);
  } else {
    network = load_mix(all, runtime, device, prefers_speed);
  }
  source.close();
  for (ModelSource& adapter : adapters) adapter.close();
}

LoadedModel::~LoadedModel() {
  try {
    Device& device = network->store().device();
    const auto turn = device.take_turn();
    network.reset();
    device.trim();
  } catch (...) {  // The device has failed, and whoever was using it has heard so.
    return;
  }
}

}  // namespace backspool
