#include "runs/training/plan.h"
#include "models/families/family.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "framework/checkpoints/checkpoint.h"
#include "framework/checkpoints/weights.h"
#include "framework/core/reporting.h"
#include "framework/distributed/world.h"
#include "models/decoder.h"
#include "runs/loading/named_template.h"
#include "runs/settings/data_keys.h"
#include "runs/training/best_model.h"
#include "runs/training/defaults.h"
#include "runs/training/learner.h"
#include "runs/training/length.h"
#include "runs/training/memory.h"
#include "runs/training/objectives.h"
#include "runs/training/samples.h"
#include "runs/training/train_tokens.h"

namespace backspool {
namespace {

constexpr int64_t kDefaultBlock = 1024, kMostTokensAtOnce = 1 << 26;
constexpr std::string_view kCure =
    "restore it, or start a new run; one of the same shape can take these weights by init_from";

bool is_set(const Settings& settings, std::string_view key) {
  return std::ranges::any_of(settings,
                             [&](const Setting& s) { return canonical_key(s.key) == key; });
}

/// The saved keys, under the ones that are set now.
TrainConfig resumed_config(const Settings& settings, const RunState& saved) {
  TrainConfig config;
  Options options = config.options();
  Settings inherited = saved.config;
  const bool is_fine_tune = TrainConfig::from(saved.config).starts_from_model();
  std::erase_if(inherited, [&](const Setting& s) {
    return !options.is_ignored(s.key) && options.at(s.key, s.place).on_resume >= OnResume::free &&
           !(is_fine_tune && is_chosen_once(s.key));
  });
  options.apply(inherited);
  const TrainConfig before = config;
  config.min_lr.reset();
  options.apply(settings);
  // Unless it is set, the floor keeps its proportion to the peak.
  if (!config.min_lr && before.min_lr && before.learning_rate > 0) {
    config.min_lr = config.learning_rate == before.learning_rate
                        ? *before.min_lr
                        : *before.min_lr / before.learning_rate * config.learning_rate;
  }
  keep_last_length(config, settings, &before);
  config.resolve();
  if (config.init_from != before.init_from && config.init_from != "scratch")
    note_once("note: the run goes on from its own checkpoint, so the new init_from is not used");
  config.init_from = before.init_from;
  if (config.objective.name == "auto" ||
      (config.objective.is_next_token() && before.objective.is_next_token()))
    config.objective.name = before.objective.name;
  if (config.objective.name == "grpo") config.objective.reward.adopt_function();
  config.objective.resolve(config);
  if (!config.examples_per_update) config.examples_per_update = before.examples_per_update;
  if (!config.block_size) config.block_size = before.block_size;
  if (!config.examples_per_update &&
      config.batching().sequences() != before.batching().sequences()) {
    refuse(
        "batch_size x gradient_accumulation_steps was {} x {} in the run being resumed and is {} x "
        "{} now; keep their product",
        before.batch_size, before.gradient_accumulation_steps, config.batch_size,
        config.gradient_accumulation_steps);
  }
  check_unchanged(
      saved.config, config, [](const Option& o) { return o.on_resume == OnResume::fixed; }, kCure);
  return config;
}

/// An adapter that a run starts from is trained further, as it is. Only its dropout may change.
void adopt_adapter(TrainConfig& config, const LoraSpec& lora, const Settings& settings) {
  config.lora_rank = lora.rank;
  config.lora_alpha = lora.alpha;
  config.lora_targets = lora.targets;
  std::ranges::sort(config.lora_targets);
  if (!is_set(settings, "lora_dropout")) config.lora_dropout = lora.dropout;
}

void adopt_shape(Plan& plan, const Settings& settings) {
  TrainConfig& config = plan.config;
  const TrainConfig asked = config;
  const DecoderSpec& spec = plan.model.spec;
  config.shape = shape_of(spec);
  // The family's own name and head_dim are recorded only where they were asked for.
  if (asked.shape.model == spec.family->name || asked.shape.model + "_text" == spec.family->name)
    config.shape.model = asked.shape.model;
  if (!asked.shape.head_dim) config.shape.head_dim.reset();
  config.shape.init_style = asked.shape.init_style;
  config.vocab_size = spec.vocab_size;
  config.shape.dropout = asked.shape.dropout;
  plan.model.spec.dropout = static_cast<float>(asked.shape.dropout);
  config.shape.block_size = asked.block_size.value_or(std::min(kDefaultBlock, spec.context));
  if (config.shape.block_size > spec.context && !spec.learned_positions) {
    note_once(
        fmt::format("note: block_size {} is past the context of {}, which grows from {}; the new "
                    "positions start untrained",
                    config.shape.block_size, config.init_from, spec.context));
    plan.model.spec.context = config.shape.block_size;
  } else if (config.shape.block_size > spec.context) {
    refuse("block_size is {}, but the context of {} is {}", config.shape.block_size,
           config.init_from, spec.context);
  }
  if (plan.model.lora.rank > 0 && !plan.resumed) adopt_adapter(config, plan.model.lora, settings);
  config.adopted_lora = plan.model.lora;
  if (config.weights == "auto" && !plan.model.trained_weights.empty())
    config.runtime.weights = config.weights = plan.model.trained_weights;
  const Settings own = config.settings(), wanted = asked.settings();
  for (size_t i = 0; i < own.size(); ++i) {
    if (is_set(settings, own[i].key) && own[i].key != "weights" && !wanted[i].values.empty() &&
        own[i].values != wanted[i].values) {
      refuse("{} is {}, but {} has {}; remove the key", own[i].key,
             fmt::join(wanted[i].values, ","), config.init_from, fmt::join(own[i].values, ","));
    }
  }
}

void note_own_dropout(const ModelSource& model, const Settings& settings) {
  if (std::ranges::count(settings, "dropout", &Setting::key) > 0) return;
  for (const std::string_view key : model.spec.family->dropout_keys) {
    if (const double rate = model.spec.family->text_config(model.config)[key].number(0); rate > 0)
      return note_once(
          fmt::format("note: the model's {} of {} is not applied; set dropout", key, rate));
  }
}

void note_unused_keys(const TrainConfig& config) {
  const TrainConfig usual;
  if (config.lora_rank == 0 && (config.lora_alpha || config.lora_dropout > 0 ||
                                !config.lora_targets.empty() || !config.lora_train_tokens.empty()))
    note_once(
        "note: lora_rank is not set, so the whole model is trained and the other LoRA keys are not "
        "used");
  if (config.lora_rank > 0 && config.state_dtype != usual.state_dtype)
    note_once("note: adapters are small and stay float32, so state_dtype is not used");
  if (!config.update.uses_muon && (config.muon_lr != usual.muon_lr ||
                                   config.update.muon_momentum != usual.update.muon_momentum))
    note_once("note: optimizer is not muon, so muon_lr and muon_momentum are not used");
  if (config.lr_schedule != "wsd" && config.cooldown_fraction != usual.cooldown_fraction)
    note_once("note: lr_schedule is not wsd, so cooldown_fraction is not used");
}

/// A checkpoint has its template, whatever has become of the file.
void adopt_template(Plan& plan) {
  const std::string& name = plan.config.chat_template;
  std::shared_ptr<const Tokenizer>& own = plan.model.tokenizer;
  if (!plan.resumed) {
    plan.model.set_chat_template(name);
    plan.config.vocab_size = plan.config.shape.vocab_size = plan.model.spec.vocab_size;
    return;
  }
  if (TrainConfig::from(plan.resumed->config).chat_template != name) {
    own = with_chat_template(own, name);
    return;
  }
  try {
    if (with_chat_template(own, name)->chat_settings().templates != own->chat_settings().templates)
      note_once(fmt::format("note: {} has changed; the run keeps its own chat template", name));
  } catch (const InputError&) {  // It is not needed.
    return;
  }
}

/// `char` and `bpe` name a kind, so that the config that made a model can also train it further.
bool is_named(const Tokenizer& tokenizer, const TrainConfig& config) {
  const std::string& name = config.tokenizer;
  if (name == "char") return tokenizer.is_of_characters();
  if (name == "bpe") return !tokenizer.is_of_characters() && !tokenizer.takes_any_bytes();
  return find_tokenizer(name)->fingerprint() == tokenizer.fingerprint();
}

void adopt_tokenizer(Plan& plan, const std::string& accepted, DataLoader& loader) {
  TrainConfig& config = plan.config;
  std::shared_ptr<const Tokenizer>& own = plan.model.tokenizer;
  if (config.tokenizer.empty()) config.tokenizer = accepted;
  if (!own) {
    own = plan.resumed ? nullptr : loader.tokenizer_for(config);
  } else if (config.tokenizer != accepted && !is_named(*own, config)) {
    refuse("tokenizer is {}, but {} has another; remove the key", config.tokenizer,
           plan.model.folder.string());
  }
}

void build_from_shape(Plan& plan, DataLoader& loader, ModelPart part) {
  TrainConfig& config = plan.config;
  config.shape.block_size = config.block_size.value_or(kDefaultBlock);
  config.shape.vocab_size = 1;
  spec_from_shape(config.shape);  // A bad shape is refused before any data is read.
  const bool skips_data =
      config.vocab_size &&
      (config.dataset.empty() || (part == ModelPart::config && config.tokenizer == "bpe"));
  const Tokenizer* tokenizer =
      (plan.model.tokenizer = skips_data ? nullptr : loader.tokenizer_for(config)).get();
  if (tokenizer == nullptr && !config.vocab_size)
    refuse("the token files come with no tokenizer; set vocab_size, or tokenizer");
  config.shape.vocab_size = config.vocab_size ? *config.vocab_size : tokenizer->size();
  if (tokenizer != nullptr && config.shape.vocab_size < tokenizer->size()) {
    refuse("vocab_size is {}, but the tokenizer has {} tokens; remove the key",
           config.shape.vocab_size, tokenizer->size());
  }
  for (const Setting& setting : config.settings()) {
    if (!setting.values.empty() && is_key_of_other_families(setting.key, config.shape.model))
      refuse("model {} has no use for {}; remove the key", config.shape.model, setting.key);
  }
  DecoderSpec& spec = plan.model.spec = spec_from_shape(config.shape);
  config.vocab_size = spec.vocab_size;
  config.shape.n_kv_head = config.shape.kv_heads();
  const ShapeConfig made = shape_of(spec);
  config.shape.n_hidden = made.n_hidden;
  config.shape.n_expert = made.n_expert;
  config.shape.n_expert_used = made.n_expert_used;
  if (spec.experts() != nullptr && !config.router_loss) config.router_loss = 0.01;
  if (tokenizer != nullptr) spec.bos_token = tokenizer->bos();
}

ObjectiveSpec chosen_objective(const TrainConfig& config) {
  ObjectiveSpec objective = config.objective;
  objective.choose(config, config.starts_from_model());
  objective.resolve(config);
  if (objective.takes_groups() && !config.starts_from_model() && !config.dataset.empty()) {
    refuse("objective {} learns from {}, and needs a model to start from; name one with init_from",
           objective.name, objective.draws_replies ? "its own replies" : "pairs");
  }
  return objective;
}

/// The model must stop at a token that ends its documents or its replies.
void stop_at(int32_t token, ModelSource& model) {
  std::vector<int32_t>& ends = model.spec.eos_tokens;
  if (token < 0) return;
  if (std::ranges::count(ends, token) == 0) ends.push_back(token);
  model.generation.add_end(token);
}

void check_split(const Plan& plan, const TokenStream& split, std::string_view name,
                 std::string_view cure, size_t entry = 0) {
  const TrainConfig& config = plan.config;
  if (split.size() > config.shape.block_size) return;
  refuse("the dataset {} is too short: its {} split has {} tokens, and block_size {} needs {}; {}",
         name == "training" || config.val_dataset.empty() ? config.dataset[entry]
                                                          : config.val_dataset[0],
         name, split.size(), config.shape.block_size, config.shape.block_size + 1, cure);
}

void check_stream(const Plan& plan) {
  const TrainConfig& config = plan.config;
  check_split(plan, plan.data.train, "training", "use more text, or lower block_size");
  const std::vector<double> weights = config.entry_weights();
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] > 0)
      check_split(plan, plan.data.entries[i], "training", "give it a weight of 0", i);
  }
  const bool has_no_validation =
      config.val_fraction == 0 && config.val_dataset.empty() && plan.data.validation.size() == 0;
  if (config.eval_interval > 0 && !has_no_validation) {
    check_split(plan, plan.data.validation, "validation",
                "use more text, lower block_size, or raise val_fraction");
  }
}

}  // namespace

int64_t Plan::groups(bool is_held_out) const {
  const int split = is_held_out ? 1 : 0;
  return pairs ? std::ssize((*pairs)[split]) : prompts ? std::ssize((*prompts)[split]) : 0;
}

int64_t Plan::tokens_per_update() const {
  if (const int64_t count = groups(false); count > 0) {
    const int64_t given = data.train.size() / count;
    const int64_t each =
        pairs ? given
              : config.objective.group_size() *
                    std::min(given + config.objective.max_new_tokens, config.shape.block_size);
    return each * std::min(config.batching().sequences(), count);
  }
  if (config.objective.takes_groups())
    return config.batching().tokens() * config.objective.group_size();
  if (!packs_updates()) return config.batching().tokens();
  const int64_t examples = std::max<int64_t>(std::ssize(data.conversations->train.examples), 1);
  return std::max<int64_t>(data.train.size() / ceil_div(examples, config.batching().sequences()),
                           1);
}

void check_unchanged(const Settings& saved, const TrainConfig& config,
                     const std::function<bool(const Option&)>& matters, std::string_view cure) {
  TrainConfig before;
  Options options = before.options();
  options.apply(saved);
  for (const Setting& now : config.settings()) {
    const Option& then = options.at(now.key);
    if (!matters(then) || then.values() == now.values) continue;
    refuse("{} was {} in the run in {}, and is {} now; {}", now.key, fmt::join(then.values(), ","),
           config.out_dir, fmt::join(now.values, ","), cure);
  }
}

void check_same_data(const Settings& saved, std::string_view fingerprint, const Plan& plan,
                     std::string_view cure) {
  if (plan.data.has_fingerprint(fingerprint)) return;
  TrainConfig config = plan.config;
  Options readers;
  add_data_options(config.data_rules, readers);
  add_conversation_options(config.data_rules, config.chat_template, readers);
  const int rule = rule_of_fingerprint(fingerprint);
  const auto reads_data = [&](const Option& key) {
    // The files of an earlier rule's run may have moved, and its fingerprint cannot vouch for them.
    return (names_data(key.name) && rule == TrainingData::kRule) ||
           readers.find(key.name) != nullptr;
  };
  // What rule 1 read may need other keys to be read at all.
  if (rule > 1)
    check_unchanged(saved, config, reads_data, fmt::format("the data has changed, so {}", cure));
  if (plan.data.excuses_change_from(fingerprint)) return;
  std::vector<std::string> inputs = config.dataset;
  inputs.insert(inputs.end(), config.val_dataset.begin(), config.val_dataset.end());
  refuse("the dataset {}{} has changed since the run in {} was saved; {}", some_of(inputs),
         plan.data.conversations ? " or the chat template" : "", config.out_dir, cure);
}

Plan plan_model(const Settings& settings, DataLoader& loader, ModelPart part) {
  Plan plan{TrainConfig::from(settings)};
  TrainConfig& config = plan.config;
  const fs::path last = current_version(expand_home(config.out_dir) / "last");
  if (config.resume == "true" && !is_checkpoint(last)) {
    refuse("there is no checkpoint to resume in {}; set resume to auto to start one",
           last.string());
  }
  if (config.resume != "false" && is_checkpoint(last)) {
    verify_checkpoint(last, true);
    plan.resumed = RunState::read(last);
    plan.resumed->best_val_loss = best_loss_so_far(*plan.resumed, last.parent_path() / "best");
    config = resumed_config(settings, *plan.resumed);
    plan.model = ModelSource(last, config.runtime.base_model,
                             config.lora_rank > 0 ? ModelPart::weights : ModelPart::tokenizer);
    plan.model.adapter_weights.reset();  // The next save must be able to remove its file.
    adopt_shape(plan, {});
    adopt_tokenizer(plan, TrainConfig::from(plan.resumed->config).tokenizer, loader);
  } else if (config.starts_from_model()) {
    Plan trial{config, ModelSource(config.init_from, config.runtime.base_model, ModelPart::config)};
    adopt_shape(trial, settings);  // A contradiction is refused before the weights are downloaded.
    plan.chosen = keys_to_choose(settings);
    plan.saves_at_evaluations = !has_value(settings, "checkpoint_interval");
    const ObjectiveSpec objective = chosen_objective(config);
    config = TrainConfig::from(
        with_fine_tuning_defaults(settings, trial.config.lora_rank > 0, objective));
    plan.model = ModelSource(config.init_from, config.runtime.base_model, part);
    adopt_shape(plan, settings);
    config.objective = objective;
    if (part == ModelPart::weights) note_own_dropout(plan.model, settings);
    const fs::path taken = plan.model.folder;
    if (part == ModelPart::weights &&
        taken.parent_path() / "" == expand_home(config.init_from) / "")
      note("starting from {}/ of the run in {}", taken.filename().string(), config.init_from);
    if (part >= ModelPart::tokenizer)
      adopt_tokenizer(plan, plan.model.tokenizer ? config.init_from : "", loader);
  } else {
    config.objective = chosen_objective(config);
    build_from_shape(plan, loader, part);
  }
  if (plan.model.tokenizer) {
    adopt_template(plan);
    stop_at(plan.model.tokenizer->eos(), plan.model);
  }
  open_frozen_model(plan, part);
  config.block_size = config.shape.block_size;
  if (config.batch_size * config.shape.block_size > kMostTokensAtOnce) {
    refuse(
        "batch_size x block_size is past the limit of {} tokens at a time; lower batch_size, and "
        "raise gradient_accumulation_steps",
        kMostTokensAtOnce);
  }
  return plan;
}

Plan plan_run(const Settings& settings, DataLoader& loader) {
  Plan plan = plan_model(settings, loader, ModelPart::weights);
  const TrainConfig& config = plan.config;
  note_unused_keys(config);
  check_objective(plan);
  if (!plan.model.folder.empty())
    check_weights(*make_trained_model(config, plan.model), plan.model.opened());
  if (plan.resumed && config.lora_rank > 0 &&
      !plan.model.has_base_fingerprint(plan.resumed->base_fingerprint)) {
    refuse(
        "the base model {} has changed since the run in {} was saved; restore it, or say with "
        "--base where it is",
        plan.model.lora.base, config.out_dir);
  }
  load_fitted_data(plan, loader);
  if (const auto& frozen = config.objective.frozen_spec;
      frozen && frozen->context < config.shape.block_size) {
    refuse("block_size is {}, but the context of the {} is {}", config.shape.block_size,
           config.objective.frozen_key(), frozen->context);
  }
  if (plan.data.conversations) plan.data.conversations->check(config);
  if (!plan.data.conversations && !config.objective.takes_groups()) check_stream(plan);
  if (config.lora_rank > 0 && plan.data.end_of_turn >= 0 &&
      std::ranges::count(plan.model.spec.eos_tokens, plan.data.end_of_turn) == 0)
    note_once(
        "note: peft stops only at the base's EOS, which does not end these replies; use `export` "
        "for transformers");
  stop_at(plan.data.end_of_turn, plan.model);
  if (plan.resumed) {
    check_same_data(plan.resumed->config, plan.resumed->data_fingerprint, plan, kCure);
    plan.resumed->data_fingerprint = plan.data.fingerprint();
  }
  choose_train_tokens(plan);
  choose_batches(plan, placement().size);
  count_length(plan);
  if (plan.resumed && config.max_iters && *config.max_iters < plan.resumed->step) {
    refuse("max_iters is {}, but the run has already made {} updates", *config.max_iters,
           plan.resumed->step);
  }
  if (config.sample_interval > 0) sample_request(plan);
  fit_to_memory(plan, placement().size);
  return plan;
}

}  // namespace backspool
