#include "runs/training/objectives.h"

#include "framework/checkpoints/weights.h"
#include "framework/core/reporting.h"
#include "framework/objectives/distillation.h"
#include "framework/objectives/grpo.h"
#include "models/decoder.h"
#include "models/lora.h"
#include "runs/feedback/rollouts.h"
#include "runs/training/batches.h"

namespace backspool {
namespace {

/// What an objective may be made of. It takes only what it needs.
struct Ingredients {
  std::function<NextToken::Rows()> rows;
  NextToken::Samples samples;
  std::shared_ptr<const PairSplits> pairs;
  std::function<std::unique_ptr<ReplySource>()> replies;
  ModelSource frozen;  ///< Without weights, it gets random ones.
};

std::shared_ptr<const LanguageModel> load_frozen(const TrainConfig& config,
                                                 const ModelSource& source,
                                                 const LanguageModel& beside, const Site& site) {
  Runtime runtime = config.runtime;
  const DType arithmetic = runtime.arithmetic(site.device.info(), true);
  const std::string& weights = config.objective.teacher_weights;
  if (config.objective.name == "distill") runtime.weights = weights == "auto" ? "" : weights;
  const std::shared_ptr<LanguageModel> model =
      with_adapters(make_decoder(source.spec, beside.mesh()), source.lora);
  load_frozen_base(*model, source, site, arithmetic, runtime.weight_type());
  // A reference must round as the model's own base does, or they would differ from the start.
  ParameterStore& base = model->base().store();
  config.objective.name == "distill" ? base.interleave() : base.freeze();
  if (!model->is_adapted()) return model;
  model->allocate(site.device, base.precision(), ParameterStore::Use::inference);
  TensorArray adapter(model->store());
  if (source.adapter_weights) load_tensors(*model, *source.adapter_weights, adapter);
  return model;
}

std::unique_ptr<Objective> make_objective(const TrainConfig& config, const LanguageModel& model,
                                          const Site& site, const Ingredients& from) {
  const ObjectiveSpec& spec = config.objective;
  const Batching batching = config.batching();
  if (spec.is_next_token())
    return std::make_unique<NextToken>(model, from.rows(), batching, from.samples);
  if (spec.name == "dpo")
    return std::make_unique<Dpo>(model, from.pairs, batching,
                                 Dpo::Terms{spec.dpo_beta, spec.sft_weight});
  if (spec.name == "grpo") {
    Grpo::Terms terms{static_cast<float>(spec.temperature), spec.kl_beta};
    if (spec.has_kl_term() && spec.frozen_spec) {
      terms.reference = load_frozen(config, from.frozen, model, site);
    } else if (spec.has_kl_term()) {  // A new adapter changes nothing, so the start is its base.
      terms.reference = {std::shared_ptr<void>(), &model.base()};
    }
    return std::make_unique<Grpo>(model, from.replies(), batching, std::move(terms));
  }
  Teacher teacher{load_frozen(config, from.frozen, model, site),
                  static_cast<float>(spec.distill_temperature),
                  static_cast<float>(spec.sft_weight)};
  if (spec.draws_replies)
    return std::make_unique<ReplyDistillation>(model, from.replies(), batching, std::move(teacher));
  return std::make_unique<TextDistillation>(model, from.rows(), batching, from.samples,
                                            std::move(teacher));
}

/// Groups that each fill a batch, share one token, and have something to learn.
class BlankReplies final : public ReplySource {
 public:
  BlankReplies(int64_t groups, int64_t places) {
    const int64_t length = ceil_div(places - 1, 2);
    DrawnReply reply{std::vector<int32_t>(std::max<int64_t>(length, 1)), {}};
    reply.logprobs.resize(reply.ids.size());
    DrawnReply other = reply;
    other.ids[0] = 1;
    other.reward = 1;
    groups_.assign(groups, {{0}, {reply, other}});
  }
  std::vector<ReplyGroup> draw(int64_t /*iter*/) override { return groups_; }
  std::vector<ReplyGroup> draw_held_out(int64_t /*count*/) override { return groups_; }

 private:
  std::vector<ReplyGroup> groups_;
};

/// So that a run finds it from any folder, and at any time.
std::string lasting_name(const ModelSource& model) {
  return model.on_hub.empty() ? fs::absolute(model.folder).lexically_normal().string()
                              : model.on_hub;
}

}  // namespace

void open_frozen_model(Plan& plan, ModelPart part) {
  TrainConfig& config = plan.config;
  ObjectiveSpec& spec = config.objective;
  const bool starts_as_base = config.lora_rank > 0 && (plan.resumed || plan.model.lora.rank == 0);
  if (spec.has_kl_term() && spec.kl_reference.empty() && !starts_as_base) {
    spec.frozen_spec = plan.model.spec;
    if (!plan.model.folder.empty() && !plan.resumed) spec.kl_reference = lasting_name(plan.model);
  }
  if (spec.name == "distill") spec.frozen_spec = plan.model.spec;
  if (spec.frozen_name().empty()) {
    plan.frozen = ModelSource(plan.model.spec);
    return;
  }
  ModelSource& frozen = plan.frozen = ModelSource(spec.frozen_name(), "", part);
  const auto has_other_ids = [&] {
    const auto &own = plan.model.tokenizer, &other = frozen.tokenizer;
    return own && other && own->fingerprint() != other->fingerprint();
  };
  if (has_other_ids() && !config.chat_template.empty())
    frozen.set_chat_template(config.chat_template);
  const char* key = spec.frozen_key();
  if (has_other_ids()) {
    refuse(
        "the {} {} has another tokenizer than the model, so their predictions do not compare; "
        "choose one of the same family",
        key, frozen.name);
  }
  if (spec.name == "grpo" && frozen.spec.vocab_size < plan.model.spec.vocab_size)
    refuse("the {} {} has fewer ids than the model", key, frozen.name);
  if (frozen.name == spec.kl_reference && !frozen.spec.learned_positions)
    frozen.spec.context = std::max(frozen.spec.context, plan.model.spec.context);
  (spec.name == "distill" ? spec.teacher : spec.kl_reference) = lasting_name(frozen);
  spec.frozen_spec = frozen.spec;
}

void check_objective_keys(const TrainConfig& config) {
  const ObjectiveSpec& spec = config.objective;
  spec.check();
  if (spec.is_next_token()) return;
  if (config.runtime.tensor_parallel > 1 || config.runtime.pipeline_parallel > 1) {
    refuse(
        "objective {} shares only its data among ranks; remove tensor_parallel and "
        "pipeline_parallel",
        spec.name);
  }
  if (!spec.takes_groups()) return;
  if (config.router_loss > 0)
    refuse("objective {} has no load-balancing loss; remove router_loss", spec.name);
  if (config.runtime.dtype == "float8")
    refuse(
        "objective {} compares log-probabilities, for which dtype float8 is too coarse; use "
        "bfloat16",
        spec.name);
  if (config.shape.dropout > 0 || config.lora_dropout > 0)
    note_once(fmt::format("note: objective {} compares log-probabilities, so it has no dropout",
                          spec.name));
}

void check_objective(const Plan& plan) {
  const TrainConfig& config = plan.config;
  const ObjectiveSpec& spec = config.objective;
  check_objective_keys(config);
  if (plan.resumed && spec.frozen_spec && !plan.frozen.weights) {
    refuse("the run in {} needs its {}; name it", config.out_dir, spec.frozen_key());
  }
  if (!plan.frozen.weights) return;
  check_weights(*with_adapters(make_decoder(plan.frozen.spec), plan.frozen.lora), plan.frozen);
  if (plan.resumed && !plan.frozen.has_fingerprint(plan.resumed->frozen_weights)) {
    refuse("{} has changed since the run in {} was saved; restore it, or say with --{} where it is",
           plan.frozen.name, config.out_dir, spec.frozen_key());
  }
}

int64_t load_groups(Plan& plan) {
  const ObjectiveSpec& spec = plan.config.objective;
  const std::string saved = plan.resumed ? plan.resumed->data_fingerprint : "";
  if (!spec.draws_replies) {
    const PairData read(plan.config, plan.model, saved);
    plan.pairs = read.splits;
    plan.data = read.data;
    return read.left_out.longest;
  }
  const PromptData read(plan.config, plan.model, spec.max_new_tokens, saved);
  plan.prompts = read.splits;
  plan.data = read.data;
  for (const std::vector<PromptRecord>& split : *plan.prompts) {
    for (const PromptRecord& prompt : split) {
      if (spec.name == "grpo") spec.reward.check(prompt.record, prompt.place);
    }
  }
  return read.left_out.longest - 1 + spec.max_new_tokens;
}

ObjectiveMaker objective_of(const Plan& plan, NextToken::Rows rows) {
  return [&plan, rows = std::move(rows)](const LanguageModel& model, const Site& site) {
    const TrainConfig& config = plan.config;
    const ObjectiveSpec& spec = config.objective;
    const auto replies = [&] {
      const Rollouts::Drawing drawing{config.batching().sequences(), spec.group_size(),
                                      static_cast<float>(spec.temperature), config.batching().seed};
      return std::make_unique<Rollouts>(
          model, plan.model.tokenizer, plan.prompts, drawing,
          spec.name == "grpo" ? std::make_unique<Reward>(spec.reward) : nullptr);
    };
    const auto samples = [&plan](bool is_held_out, int64_t count) {
      return is_held_out ? validation_sample(plan, count) : training_sample(plan, count);
    };
    return make_objective(config, model, site,
                          {[&] { return rows ? rows : training_batches(plan); }, samples,
                           plan.pairs, replies, plan.frozen});
  };
}

ObjectiveMaker stand_in_objective(const TrainConfig& config, const DecoderSpec& spec, int ranks) {
  return [=](const LanguageModel& model, const Site& site) {
    const Batching batching = config.batching();
    const bool is_dpo = config.objective.name == "dpo";
    // No batch has more than an update's sequences.
    const int64_t places =
        std::min(is_dpo ? Dpo::places_in_batch(batching) : batching.batch * batching.length,
                 batching.tokens() * config.objective.group_size());
    Ingredients blank{.frozen = ModelSource(config.objective.frozen_spec.value_or(spec))};
    blank.rows = [&] {
      TokenStream zeros;
      zeros.append(std::vector<int32_t>(batching.length + 1));
      return std::make_shared<Windows>(zeros, batching.length, 0);
    };
    blank.replies = [&] { return std::make_unique<BlankReplies>(2 * ranks, places); };
    TrainConfig full = config;
    if (is_dpo) {
      const Examples pair = BlankReplies(1, places).draw_held_out(1)[0].sequences();
      blank.pairs = std::make_shared<PairSplits>(PairSplits{std::vector(2 * ranks, pair)});
      full.examples_per_update = 2 * ranks;
    }
    return make_objective(full, model, site, blank);
  };
}

}  // namespace backspool
