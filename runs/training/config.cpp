#include "runs/training/config.h"

#include <algorithm>
#include <set>

#include "framework/core/error.h"
#include "offload/fpga/cards.h"
#include "runs/settings/config_file.h"
#include "runs/training/length.h"

namespace backspool {
namespace {

constexpr double kMostIters = 1e12, kMostSequences = 1 << 20;

void add_model_keys(TrainConfig& c, Options& o) {
  o.on_resume(OnResume::fixed);
  const Heading model(o, "Model");
  o.add("model", &c.shape.model, "the family").one_of(families_from_scratch());
  o.add("n_layer", &c.shape.n_layer, "blocks");
  o.add("n_head", &c.shape.n_head, "attention heads");
  o.add("n_kv_head", &c.shape.n_kv_head, "key and value heads [n_head]");
  o.add("n_embd", &c.shape.n_embd, "the width");
  o.add("n_hidden", &c.shape.n_hidden, "the MLP's width [4 x n_embd; for Llama 8/3 x]");
  o.add("head_dim", &c.shape.head_dim, "the size of a head [n_embd / n_head]");
  o.add("attention_interval", &c.shape.attention_interval,
        "qwen3_5 has attention in every nth block [4]");
  o.add("init_style", &c.shape.init_style, "how new weights are drawn")
      .one_of({"nanogpt", "modern"});
  o.add("bias", &c.shape.bias, "give layers biases");
  o.add("dropout", &c.shape.dropout, "the share that training drops").at_least(0).below(1);
  o.add("rope_theta", &c.shape.rope_theta, "the base of Llama's rotary positions")
      .between(0, 1e20)
      .above(0);
  o.add("tie_embeddings", &c.shape.tie_embeddings, "share the embedding with the head [true]");
  o.add("vocab_size", &c.vocab_size, "for bpe to learn, or for token files with no tokenizer")
      .between(1, DecoderSpec::kMaxSize);
  const Heading batches(o, "Batches");
  o.add("block_size", &c.block_size,
        "tokens in a sequence [1024, or the model's context if less; in a fine-tune, the longest "
        "conversation's]")
      .between(1, DecoderSpec::kMaxSize);
  const Heading seed(o, "Model");
  o.add("seed", &c.seed, "of the weights, the batches and dropout");
}

void add_expert_keys(TrainConfig& c, Options& o) {
  const Heading heading(o, "Experts");
  o.add("n_expert", &c.shape.n_expert, "experts in each block of qwen3_moe [8]");
  o.add("n_expert_used", &c.shape.n_expert_used, "how many of them a token goes through [2]");
  o.add("n_expert_hidden", &c.shape.n_expert_hidden,
        "an expert's width [n_hidden / n_expert_used]");
  o.add("router_loss", &c.router_loss,
        "the weight of the experts' load-balancing loss [0.01 from scratch, else 0]")
      .between(0, 1e6);
}

void add_lora_keys(TrainConfig& c, Options& o) {
  const Heading lora(o, "LoRA");
  o.add("lora_rank", &c.lora_rank, "train LoRA adapters of this rank, and not the model; 0 is off")
      .between(0, LoraSpec::kMostRank);
  o.add("lora_alpha", &c.lora_alpha, "their change is scaled by this / the rank [2 x the rank]")
      .between(0, 1e9)
      .above(0);
  o.add("lora_dropout", &c.lora_dropout, "the share of their inputs that training drops")
      .at_least(0)
      .below(1);
  o.add("lora_targets", &c.lora_targets,
        "modules such as q_proj, or experts [all of a block's matrices; beside experts, "
        "attention's]");
  o.add("lora_train_tokens", &c.lora_train_tokens,
        "tokens or ids whose embeddings train too, or none [auto: the template's untrained ones]");
}

void add_data_keys(TrainConfig& c, Options& o) {
  c.add_split_options(o);
  const Heading update(o, "Batches");
  o.add("examples_per_update", &c.examples_per_update,
        "conversations, pairs or prompts in an update [chosen, unless batch_size is set]")
      .between(1, kMostSequences);
  o.on_resume(OnResume::inherited);
  c.add_input_options(o);
  const Heading batches(o, "Batches");
  o.add("batch_size", &c.batch_size, "sequences at a time").between(1, kMostSequences);
  o.add("gradient_accumulation_steps", &c.gradient_accumulation_steps, "batches in an update")
      .between(1, kMostSequences);
}

void add_optimizer_keys(TrainConfig& c, Options& o) {
  o.on_resume(OnResume::fixed);
  const Heading optimizer(o, "Optimizer");
  o.add("optimizer", &c.optimizer, "the update rule").one_of({"adamw", "sgd", "adagrad", "muon"});
  o.add("muon_momentum", &c.update.muon_momentum, "of Muon's matrices").at_least(0).below(1);
  o.add("beta1", &c.update.beta1, "also SGD's momentum").at_least(0).below(1);
  o.add("beta2", &c.update.beta2, "the memory of AdamW's second moment").between(0, 0.9999999);
  o.add("eps", &c.update.eps, "keeps divisions finite").at_least(1e-37);
  o.add("weight_decay", &c.update.weight_decay, "of matrices, and without Muon of embeddings")
      .at_least(0);
  o.add("grad_clip", &c.update.grad_clip, "the largest gradient norm; 0 is off").at_least(0);
  o.on_resume(OnResume::inherited);
  o.add("state_dtype", &c.state_dtype,
        "of weights, gradients and moments; bfloat16 is 8 bytes a weight")
      .one_of({"float32", "bfloat16"});
  const Heading rates(o, "Learning rate");
  o.add("learning_rate", &c.learning_rate, "the peak rate; in a fine-tune 5e-5, or 3e-4 with LoRA")
      .at_least(0);
  o.add("embedding_lr", &c.embedding_lr, "the embeddings' peak rate [learning_rate]").at_least(0);
  o.add("muon_lr", &c.muon_lr, "the peak rate of Muon's matrices").at_least(0);
  const Heading length(o, "Length");
  o.add("epochs", &c.epochs, "passes over the data, in place of max_iters").above(0);
  o.add("max_tokens", &c.max_tokens, "tokens to train on, in place of max_iters").above(0);
  o.add("max_minutes", &c.max_minutes, "the time to train for, in place of max_iters").above(0);
  o.add("max_iters", &c.max_iters, "updates [5000; a fine-tune has 3 epochs]")
      .between(0, kMostIters);
  const Heading schedule(o, "Learning rate");
  o.add("decay_lr", &c.decay_lr, "follow lr_schedule; false is a constant rate [true]");
  o.add("lr_schedule", &c.lr_schedule, "how every rate falls after the warm-up")
      .one_of({"cosine", "linear", "wsd"});
  o.add("cooldown_fraction", &c.cooldown_fraction, "the last share of the run, in which wsd falls")
      .between(0, 1)
      .above(0);
  o.add("warmup_iters", &c.warmup_iters, "updates of warm-up [100, or max_iters / 10 if less]")
      .between(0, kMostIters);
  o.add("lr_decay_iters", &c.lr_decay_iters, "where the fall ends [max_iters]")
      .between(0, kMostIters);
  o.add("min_lr", &c.min_lr, "the rate from there on [learning_rate / 10]").at_least(0);
}

void add_run_keys(TrainConfig& c, Options& o) {
  const Heading optimizer(o, "Optimizer");
  o.add("grad_keep_fraction", &c.grad_keep_fraction, "the share of gradients that top-k keeps")
      .between(0, 1)
      .above(0);
  const Heading model(o, "Model");
  o.add("init_from", &c.init_from, "scratch, or a model to fine-tune").alias("m");
  o.on_resume(OnResume::free);
  const Heading logs(o, "Logs and checkpoints");
  o.add("log_interval", &c.log_interval, "updates between log lines; 0 is off").at_least(0);
  const Heading validation(o, "Validation");
  o.add("eval_interval", &c.eval_interval, "updates between evaluations; 0 is off").at_least(0);
  o.add("eval_iters", &c.eval_iters, "batches in an evaluation, or updates' worth of examples")
      .between(1, 1e9);
  const Heading checkpoints(o, "Logs and checkpoints");
  o.add("checkpoint_interval", &c.checkpoint_interval,
        "updates between saves of last/; 0 is off [eval_interval, or 1000 if that is 0]")
      .at_least(0);
  o.add("keep_interval", &c.keep_interval,
        "updates between models that are kept, as step_<N>/; 0 is off")
      .at_least(0);
  o.add("sample_interval", &c.sample_interval, "updates between samples in samples.txt; 0 is off")
      .at_least(0);
  o.add("sample_prompt", &c.sample_prompt, "the text that they continue [BOS, or a newline]");
  o.add("save_dtype", &c.save_dtype, "of best/ and step_<N>/")
      .one_of({"float32", "bfloat16", "float16"});
  o.on_resume(OnResume::local);
  o.add("out_dir", &c.out_dir, "for logs and checkpoints [out/<config name>]");
  o.add("resume", &c.resume, "continue from out_dir").one_of({"false", "true", "auto"});
  o.add("overwrite", &c.overwrite, "replace the run in out_dir");
  o.add("tensorboard", &c.tensorboard, "also write the metrics as TensorBoard's events");
  const Heading memory(o, "Memory");
  o.add("recompute", &c.recompute,
        "gradient checkpointing, of the activations that do not fit, of all or of none")
      .one_of({"auto", "true", "false"});
  o.add("offload", &c.offload, "where the optimizer runs").one_of({"none", "host", "nvme", "fpga"});
  o.add("offload_dirs", &c.offload_dirs, "for its state, one on each drive [out_dir]");
  o.add("xclbin", &c.xclbin,
        "the FPGA binary, or emulated [~/bins/adam.xclbin or topk_adam.xclbin]");
  o.add("shard_optimizer", &c.shard_optimizer, "split its state over the data-parallel ranks");
  c.runtime.add_training_options(o);
  o.on_resume(OnResume::inherited);
  const Heading device(o, "Device");
  o.add("weights", &c.weights,
        "the type of weights that are not trained, such as LoRA's base [as they are stored]")
      .one_of({"auto", "float32", "bfloat16", "float16", "q8_0", "q4_0"});
}

}  // namespace

TrainConfig TrainConfig::from(const Settings& settings) {
  TrainConfig config;
  config.options().apply(settings);
  keep_last_length(config, settings);
  config.resolve();
  return config;
}

Options TrainConfig::options() {
  Options table;
  add_model_keys(*this, table);
  add_expert_keys(*this, table);
  add_lora_keys(*this, table);
  add_data_keys(*this, table);
  objective.add_options(table);
  add_optimizer_keys(*this, table);
  add_run_keys(*this, table);
  for (const char* key : {"compile", "data_rule", "backend", "always_save_checkpoint", "wandb_*"})
    table.ignore(key);
  return table;
}

void TrainConfig::resolve() {
  if (init_from == "resume") {
    resume = "true";
    init_from = "scratch";
  }
  if (out_dir.empty()) refuse("out_dir is empty; name a folder");
  static const std::map<std::string, UpdateRule> kRules = {{"adamw", UpdateRule::adamw},
                                                           {"sgd", UpdateRule::sgd},
                                                           {"adagrad", UpdateRule::adagrad},
                                                           {"muon", UpdateRule::adamw}};
  update.rule = kRules.at(optimizer);
  update.uses_muon = optimizer == "muon";
  if (update.uses_muon && offload != "none")
    refuse(
        "optimizer muon cannot be used with offload {}, as its matrix products need the device; "
        "set offload to none, or optimizer to adamw",
        offload);
  if (state_type() != DType::float32 && offload == "fpga")
    refuse("offload fpga needs state_dtype float32, the type of its kernels; or offload to nvme");
  if (state_type() != DType::float32 && grad_keep_fraction < 1)
    refuse("grad_keep_fraction needs state_dtype float32, to carry what it does not keep");
  runtime.weights = weights == "auto" ? "" : weights;
  update.seed = seed;
  const double peak = schedule().peak;
  update.embedding_factor = embedding_lr.value_or(learning_rate) / peak;
  update.muon_factor = muon_lr / peak;
  update.other_factor = learning_rate / peak;
  if (max_iters || !(epochs || max_tokens || max_minutes)) set_length(max_iters.value_or(5000));
  // Through text, so that a tenth of 6e-4 is 6e-5 to the last digit.
  min_lr = std::min(
      min_lr.value_or(std::strtod(fmt::format("{:.15g}", learning_rate / 10).c_str(), nullptr)),
      learning_rate);
  checkpoint_interval = checkpoint_interval.value_or(eval_interval > 0 ? eval_interval : 1000);
  std::set<std::string> targets;
  for (const std::string& list : lora_targets) {
    for (const std::string& target : split_list(list)) targets.insert(target);
  }
  if (targets.contains("all-linear")) targets.clear();
  lora_targets.assign(targets.begin(), targets.end());
  resolve_datasets();
}

void TrainConfig::set_length(int64_t updates) {
  if (static_cast<double>(updates) > kMostIters)
    refuse("the run would pass the limit of {:g} updates", kMostIters);
  max_iters = updates;
  warmup_iters = warmup_iters.value_or(std::min<int64_t>(100, updates / 10));
  lr_decay_iters = lr_decay_iters.value_or(updates);
}

Settings TrainConfig::settings() const {
  TrainConfig copy = *this;
  const Options table = copy.options();
  Settings all;
  for (const Option& option : table.all()) all.push_back({option.name, option.values()});
  return all;
}

Batching TrainConfig::batching() const {
  return {shape.block_size,
          batch_size,
          examples_per_update.value_or(batch_size * gradient_accumulation_steps),
          static_cast<uint64_t>(seed),
          recompute == "true"   ? Recompute::everything()
          : recompute == "auto" ? fitted_recompute
                                : Recompute(),
          static_cast<float>(router_loss.value_or(0))};
}

LoraSpec TrainConfig::lora() const {
  LoraSpec spec = adopted_lora;
  spec.rank = lora_rank;
  spec.alpha = lora_alpha.value_or(2 * static_cast<double>(lora_rank));
  spec.dropout = lora_dropout;
  spec.targets = lora_targets;
  return spec;
}

Schedule TrainConfig::schedule() const {
  using enum Schedule::Curve;
  return {.peak = learning_rate > 0 ? learning_rate : 1,
          .floor = learning_rate > 0 ? min_lr.value_or(0) : 0,
          .warmup_iters = warmup_iters.value_or(0),
          .decay_iters = lr_decay_iters.value_or(0),
          .decays = decay_lr,
          .curve = lr_schedule == "wsd"      ? wsd
                   : lr_schedule == "linear" ? linear
                                             : cosine,
          .cooldown_fraction = cooldown_fraction};
}

OffloadSettings TrainConfig::offload_settings() const {
  OffloadSettings where{.is_sparse = grad_keep_fraction < 1};
  if (offload == "host") return where;
  for (const std::string& folder : anchored(offload_dirs)) where.folders.emplace_back(folder);
  if (where.folders.empty()) where.folders = {expand_home(out_dir)};
  if (offload == "fpga")
    where.xclbin = xclbin.empty() ? offload::usual_xclbin(update.rule, where.is_sparse) : xclbin;
  return where;
}

bool has_value(const Settings& settings, std::string_view key) {
  const auto last = std::find_if(settings.rbegin(), settings.rend(), [&](const Setting& s) {
    return canonical_key(s.key) == canonical_key(key);
  });
  return last != settings.rend() && !last->values.empty();
}

Settings layered(const fs::path& file, const Settings& from_file, const Settings& overrides) {
  Settings all = {{"out_dir", {"out" / file.stem()}}};
  all.insert(all.end(), from_file.begin(), from_file.end());
  all.insert(all.end(), overrides.begin(), overrides.end());
  return all;
}

}  // namespace backspool
