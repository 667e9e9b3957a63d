// Every key of a training config.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "framework/engine/trainer.h"
#include "models/lora_spec.h"
#include "models/shape_config.h"
#include "offload/offload_optimizer.h"
#include "optimizers/schedule.h"
#include "runs/datasets/data_spec.h"
#include "runs/feedback/objective_spec.h"
#include "runs/settings/options.h"
#include "runs/settings/runtime.h"

namespace backspool {

/// The keys whose defaults depend on others are optional until `resolve`.
struct TrainConfig : DataSpec {
  ShapeConfig shape;
  std::optional<double> router_loss;
  std::string init_from = "scratch", resume = "false", out_dir;
  bool overwrite = false;

  int64_t batch_size = 12, gradient_accumulation_steps = 1;
  std::optional<int64_t> examples_per_update;  ///< In place of the product of those two.

  ObjectiveSpec objective;

  int64_t lora_rank = 0;
  std::optional<double> lora_alpha;
  double lora_dropout = 0;
  std::vector<std::string> lora_targets, lora_train_tokens;
  std::string weights = "auto";  ///< Of a frozen base. `resolve` hands it to `runtime`.
  LoraSpec adopted_lora;         ///< No key: the adapter that the run goes on from, if any.

  std::string optimizer = "adamw";
  OptimizerSettings update;
  double learning_rate = 6e-4, muon_lr = 0.02;
  std::optional<double> embedding_lr;
  /// Of these four, the one that was set last counts, and becomes `max_iters`.
  std::optional<double> epochs, max_tokens, max_minutes;
  std::optional<int64_t> max_iters;
  bool decay_lr = true;
  std::string lr_schedule = "cosine";
  double cooldown_fraction = 0.6;
  std::optional<int64_t> warmup_iters, lr_decay_iters;
  std::optional<double> min_lr;

  int64_t log_interval = 10, eval_interval = 250, eval_iters = 50;
  std::optional<int64_t> checkpoint_interval;
  int64_t keep_interval = 0, sample_interval = 0;
  std::string save_dtype = "float32", sample_prompt;
  bool tensorboard = false;

  std::string recompute = "auto", state_dtype = "float32";
  Recompute fitted_recompute;  ///< No key: what `fit_to_memory` has made of `auto`.
  bool shard_optimizer = false;
  std::string offload = "none", xclbin;
  std::vector<std::string> offload_dirs;
  double grad_keep_fraction = 1;
  Runtime runtime;

  /// Resolved.
  static TrainConfig from(const Settings& settings);
  /// The table of keys. It points into this config.
  Options options();
  /// Fills in the defaults that depend on other keys, but not on the model or the data.
  void resolve();
  /// Sets `max_iters`, and the defaults that follow from it.
  void set_length(int64_t updates);
  /// Every key with its value.
  Settings settings() const;

  Batching batching() const;
  bool starts_from_model() const { return init_from != "scratch"; }
  /// Of each split; they are examples, if that is what an update counts.
  int64_t evaluated_rows() const { return eval_iters * examples_per_update.value_or(batch_size); }
  /// Of the trained matrices' gradients and optimizer state. Adapters are small, and keep float32.
  DType state_type() const { return lora_rank > 0 ? DType::float32 : dtype_named(state_dtype); }
  LoraSpec lora() const;
  /// Of `learning_rate`, unless that is 0. The other rates are multiples of it.
  Schedule schedule() const;
  OffloadSettings offload_settings() const;
};

/// Whether the last setting of that key, if there is one, is not empty.
bool has_value(const Settings& settings, std::string_view key);

/// A config file's settings, then those of the command line, with `out_dir`'s default first.
Settings layered(const fs::path& file, const Settings& from_file, const Settings& overrides);

}  // namespace backspool
