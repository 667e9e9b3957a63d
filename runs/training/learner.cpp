#include "runs/training/learner.h"

#include "framework/checkpoints/weights.h"
#include "framework/core/reporting.h"
#include "models/decoder.h"
#include "models/lora.h"
#include "optimizers/device_optimizer.h"
#include "optimizers/muon.h"
#include "optimizers/sharded.h"
#include "optimizers/top_k.h"

namespace backspool {

namespace {

/// Allocates the model, and fills any frozen base. Returns the files of what is trained.
const SafetensorsReader* allocate(LanguageModel& model, const ModelSource& source, const Site& site,
                                  DType arithmetic, DType state, std::optional<DType> weights) {
  const DeviceInfo& device = site.device.info();
  if (!model.is_adapted()) {
    Precision precision = Precision::choose(device, arithmetic, state);
    precision.state = state;
    model.store().allocate(site.device, precision);
    return source.weights.get();
  }
  load_frozen_base(model, source, site, arithmetic, weights);
  model.base().store().freeze();
  model.allocate(site.device, model.base().store().precision(), ParameterStore::Use::training);
  return source.adapter_weights.get();
}

}  // namespace

void load_frozen_base(LanguageModel& model, const ModelSource& source, const Site& site,
                      DType arithmetic, std::optional<DType> weights) {
  ParameterStore& base = model.base().store();
  if (source.weights) {
    load_for_inference(model.base(), *source.weights, site.device, arithmetic, weights);
  } else {
    base.allocate(site.device,
                  Precision::choose(site.device.info(), arithmetic, source.spec.stored, weights),
                  ParameterStore::Use::inference);
    if (!site.is_dry) initialize_weights(base, 0, *weights_of(base));
  }
}

std::unique_ptr<LanguageModel> make_trained_model(const TrainConfig& config,
                                                  const ModelSource& source, const Mesh& mesh) {
  const std::optional<DType> weights = config.runtime.weight_type();
  if (weights && config.lora_rank == 0)
    refuse("weights is the type of a frozen base; set lora_rank too, or remove the key");
  if (weights && *weights != DType::bfloat16 && config.runtime.dtype == "float8")
    refuse("dtype float8 cannot be used with weights {}; set dtype to bfloat16", config.weights);
  LoraSpec lora = config.lora();
  lora.base = source.lora.base;
  if (config.adopted_lora.rank == 0) {
    lora.embedding_tokens = source.lora.embedding_tokens;
    lora.head_tokens = source.lora.head_tokens;
  }
  return with_adapters(make_decoder(source.spec, mesh), lora);
}

Learner::Learner(const TrainConfig& config, const ModelSource& source, const Site& site,
                 const ObjectiveMaker& make_objective)
    : batching(config.batching()),
      schedule(config.schedule()),
      settings(config.update),
      model(make_trained_model(config, source, config.runtime.training_mesh(site.world))) {
  const SafetensorsReader* files =
      allocate(*model, source, site, config.runtime.arithmetic(site.device.info(), true),
               config.state_type(), config.runtime.weight_type());
  ParameterStore& store = model->store();
  if (config.runtime.dtype == "float8") {
    model->base().store().train_in_float8();
    if (batching.length % 16 != 0)
      refuse("dtype float8 needs a block_size that is a multiple of 16, not {}", batching.length);
  }

  const bool is_sharded = config.shard_optimizer && store.mesh().data.size() > 1;
  const GroupRanges ranges =
      is_sharded ? GroupRanges{store.share_of(0), store.share_of(1)} : all_of(store);
  if (settings.uses_muon) {
    optimizer = std::make_unique<MuonOptimizer>(store, settings, ranges);
  } else if (config.offload == "none" || site.is_dry) {
    optimizer = std::make_unique<DeviceOptimizer>(
        store, settings, config.offload == "none" ? ranges : GroupRanges());
  } else {
    auto remote =
        std::make_unique<OffloadOptimizer>(store, settings, config.offload_settings(), ranges);
    offloaded = remote.get();
    optimizer = std::move(remote);
  }
  if (is_sharded) optimizer = std::make_unique<ShardedOptimizer>(store, std::move(optimizer));
  if (config.grad_keep_fraction < 1)
    optimizer =
        std::make_unique<TopKOptimizer>(store, std::move(optimizer), config.grad_keep_fraction);

  if (files != nullptr) {
    load_tensors(*model, *files, optimizer->weights());
    other_parts = OtherParts(*model, *files, site.world.is_first());
  } else if (!site.is_dry) {
    model->initialize(batching.seed, optimizer->weights());
  }
  optimizer->publish();
  objective = make_objective(*model, site);
  trainer = std::make_unique<Trainer>(store, *optimizer, *objective);
}

void Learner::enqueue(int64_t iter) {
  trainer->enqueue(iter, settings.scalars(iter, schedule.rate_at(iter)));
}

double Learner::seconds_per_update(Range iters) {
  const Stopwatch watch;
  for (int64_t iter = iters.first; iter < iters.end; ++iter) {
    enqueue(iter);
    while (trainer->is_busy()) trainer->collect();
  }
  while (!trainer->is_idle()) trainer->collect();
  model->store().device().synchronize();
  return watch.seconds() / static_cast<double>(iters.count());
}

void Learner::save(const fs::path& folder, std::optional<DType> dtype) const {
  save_tensors(*model, optimizer->weights(), folder, model->file_names().weights, dtype,
               other_parts);
  for (const auto& [state, array] : optimizer->state()) {
    if (!dtype) save_tensors(*model, *array, folder, stem_of(state), std::nullopt);
  }
  if (!Group::world().is_first()) return;
  write_file(folder / model->file_names().config,
             model->config_json(dtype.value_or(model->store().precision().state)));
}

double Learner::utilization(double step_seconds) const {
  const DeviceInfo& info = model->store().device().info();
  const double peak = model->store().precision().activations == DType::float32
                          ? info.peak_float32_flops
                          : info.peak_bfloat16_flops;
  const double flops =
      model->training_flops_per_token(batching.length) * static_cast<double>(batching.tokens());
  return peak > 0 ? flops / step_seconds / peak / model->mesh().world.size() : 0;
}

}  // namespace backspool
