#include "runs/evaluation/evaluation.h"

#include <cmath>

#include "framework/core/reporting.h"
#include "framework/engine/evaluator.h"
#include "framework/engine/tasks.h"
#include "runs/datasets/data.h"
#include "runs/evaluation/feedback_tasks.h"
#include "runs/evaluation/scored_text.h"
#include "runs/feedback/pairs.h"
#include "runs/loading/named_template.h"
#include "runs/loading/run_state.h"
#include "runs/settings/data_keys.h"

namespace backspool {
namespace {

constexpr int64_t kDefaultContext = 2048;

/// The inputs are checked and ready, and only the weights are still to be loaded.
struct Evaluation {
  std::function<Scores(const LanguageModel&, Divergence*)> score;
  uint64_t text = 0;  ///< Equal where the same text is scored.
  std::string rules;  ///< By which replies are drawn and rewarded.
  bool compares_pairs = false;
};

struct TokensToScore {
  TokenStream tokens;
  DataRules rules;  ///< By which they were read.
  ScoredText::AddedEnds added_ends;
  std::optional<Examples> examples;  ///< In place of `tokens`, if there are conversations.
};

std::optional<RunState> state_of_run(const ModelSource& source) {
  std::optional<RunState> state;
  source.revisit([&](const fs::path& folder) {
    state.reset();
    if (fs::exists(folder / RunState::kFile)) state = RunState::read(folder);
  });
  return state;
}

/// Whether a run started from this model.
bool is_start_of(const RunState& run, const ModelSource& model) {
  const fs::path start = expand_home(run.value_of("init_from"));
  std::error_code missing;
  return fs::equivalent(start, model.folder, missing) ||
         fs::equivalent(start, expand_home(model.name), missing);
}

/// Of several models, the run on whose data one is scored, if that is another: a run that started
/// from it, or for a model with no data of its own, the first run.
const ModelSource* run_with_data_for(const ModelSource& model,
                                     const std::vector<ModelSource>& all) {
  const ModelSource* first = nullptr;
  for (const ModelSource& other : all) {
    const std::optional<RunState> run = state_of_run(other);
    if (!run || &other == &model) continue;
    if (is_start_of(*run, model)) return &other;
    if (first == nullptr) first = &other;
  }
  return state_of_run(model) ? nullptr : first;
}

/// Where a run was given a template, a model is scored beside it as it would have begun that run.
void adopt_template_of(const ModelSource& run, ModelSource& model) {
  const RunState state = state_of_run(run).value_or(RunState());
  if (!run.tokenizer || !model.tokenizer || state.value_of("chat_template").empty()) return;
  model.set_chat_template(run.tokenizer->chat_settings().templates.empty() ? "none" : run.name);
}

/// The data to score, and the state of the run that it is scored for, if there is one.
std::pair<DataSpec, RunState> data_to_score(const EvalOptions& options, const ModelSource& source,
                                            const ModelSource* data_run, int64_t context) {
  if (options.data.empty() && !options.chat_template.empty())
    refuse("a run's own data goes through its own chat template; give --data");
  const std::optional<RunState> run = state_of_run(data_run != nullptr ? *data_run : source);
  if (options.data.empty() && !run)
    refuse("{} is not a run with data of its own; give --data", source.folder.string());
  const RunState state = run.value_or(RunState());
  DataSpec spec = DataSpec::of_run(state.config);
  if (!options.data.empty()) {
    spec.dataset = options.data;
    spec.val_dataset.clear();
    spec.dataset_weights.clear();
    spec.data_rules = options.data_rules;
    spec.data_rules.ends_lone_text = options.split == "train" || options.split == "val";
    if (!spec.data_rules.ends_lone_text) spec.data_rules.split_names = SplitNames::none;
  }
  // A run's own conversations are cut as they were for it.
  spec.block_size = options.data.empty() && !options.context
                        ? std::min(spec.block_size.value_or(context), source.spec.context)
                        : context;
  return {spec, state};
}

TokensToScore tokens_to_score(const EvalOptions& options, const ModelSource& source,
                              const ModelSource* data_run, int64_t context) {
  const auto [spec, state] = data_to_score(options, source, data_run, context);
  const TrainingData data =
      DataLoader().load(spec, with_chat_template(source.tokenizer, options.chat_template),
                        source.spec.vocab_size, options.data.empty() ? state.data_fingerprint : "");
  if (options.data.empty() && data_run == nullptr &&
      !data.has_fingerprint(state.data_fingerprint) &&
      !data.excuses_change_from(state.data_fingerprint)) {
    refuse("the dataset {} has changed since {} was saved; restore it, or give --data",
           spec.dataset[0], source.folder.string());
  }
  const auto ends = ScoredText::added_to(data, spec.data_rules);
  const bool is_held_out =
      options.split == "val" || (options.split == "auto" && options.data.empty());
  if (is_held_out && data.validation.size() == 0)
    refuse("the run in {} has no validation split; give --data", source.folder.string());
  TokensToScore chosen{{}, spec.data_rules, ends};
  if (!is_held_out) chosen.tokens = data.train;
  if (options.split != "train") chosen.tokens.append(data.validation);
  if (const ConversationData* chats = data.conversations.get()) {
    note_once(chats->losses());
    std::ranges::for_each(chats->notes(), note_once);
    Examples& examples = chosen.examples.emplace(is_held_out ? Examples() : chats->train.examples);
    if (options.split != "train")
      std::ranges::copy(chats->validation.examples, std::back_inserter(examples));
  }
  return chosen;
}

/// What each window or example begins with, as each document does; -1 for nothing.
int32_t opening_token(const DataRules& rules, const ModelSource& source) {
  if (source.tokenizer) {
    const std::vector<int32_t> start = document_start(*source.tokenizer, rules);
    return start.empty() ? -1 : start[0];
  }
  if (rules.add_bos != "true") return -1;
  const int64_t bos = source.spec.bos_token;
  if (bos < 0 || bos >= source.spec.vocab_size)
    refuse("add_bos is true, but {} has no BOS; set it to false", source.name);
  return static_cast<int32_t>(bos);
}

TokenStream opened_with(int32_t bos, const TokenStream& tokens) {
  if (bos < 0 || tokens.size() == 0) return tokens;
  int32_t first = 0;
  tokens.read(0, {&first, 1});
  TokenStream all;
  if (first != bos) all.append({&bos, 1});
  all.append(tokens);
  return all;
}

void check_scored(double figure, const fs::path& model) {
  require(!std::isnan(figure), "{} gives a loss that is not a number; its weights may be damaged",
          model.string());
}

Scores scores_of_loss(double loss, const ScoredText& predicted, const fs::path& model) {
  check_scored(loss, model);
  const auto count = static_cast<double>(predicted.tokens);
  Scores scores{{{"loss", loss}, {"perplexity", std::exp(loss)}, {"tokens", count, true}}};
  if (predicted.bytes > 0) scores.all.push_back({"bits_per_byte", predicted.bits_per_byte(loss)});
  return scores;
}

/// Each is scored alone, on the tokens that count.
Evaluation prepare_examples(const Examples& examples, const EvalOptions& options,
                            const ModelSource& source) {
  if (options.stride) refuse("stride is for text; a conversation is scored whole");
  std::vector<Passage> passages;
  std::vector<int32_t> counted;
  const int64_t limit = options.limit.value_or(INT64_MAX);
  for (size_t i = 0; i < examples.size() && std::ssize(counted) < limit; ++i) {
    int64_t end = 0;
    for (; end < examples[i]->size() && std::ssize(counted) < limit; ++end) {
      if (examples[i]->counts[end]) counted.push_back(examples[i]->ids[end]);
    }
    Example part = examples[i]->slice({0, end});
    passages.push_back({std::move(part.ids), end - 1, std::move(part.counts)});
  }
  if (counted.empty())
    refuse("the data has no token in its loss mask; give it replies, or set train_on to all");
  TokenStream tokens;
  tokens.append(counted);
  const ScoredText predicted(tokens, source.tokenizer.get(), ScoredText::AddedEnds::all);
  const auto score = [=, folder = source.folder](const LanguageModel& model,
                                                 Divergence* divergence) {
    double total = 0;
    for (const PassageScore& one :
         score_passages(model, passages, model.context_length(), -1, divergence))
      total += one.loss;
    return scores_of_loss(total / static_cast<double>(predicted.tokens), predicted, folder);
  };
  return {score, options.data.empty() ? predicted.digest : 0};
}

Evaluation prepare_loss(const EvalOptions& options, const ModelSource& source,
                        const ModelSource* data_run, int64_t context) {
  const int64_t stride = options.stride.value_or(context);
  if (stride > context)
    refuse("stride is {}, which would skip tokens; the context is {}", stride, context);
  const auto [all, rules, ends, examples] = tokens_to_score(options, source, data_run, context);
  if (examples) return prepare_examples(*examples, options, source);
  const int32_t bos =
      opening_token(options.data_rules.add_bos == "auto" ? rules : options.data_rules, source);
  TokenStream tokens = opened_with(bos, all);
  if (options.limit && *options.limit < tokens.size()) tokens = tokens.slice(0, *options.limit + 1);
  if (tokens.size() < 2) refuse("the data has {} tokens, and a loss needs 2", tokens.size());
  const ScoredText predicted(tokens.slice(1, tokens.size() - 1), source.tokenizer.get(), ends);
  const auto score = [=, folder = source.folder](const LanguageModel& model,
                                                 Divergence* divergence) {
    return scores_of_loss(mean_loss(model, tokens, context, stride, bos, divergence), predicted,
                          folder);
  };
  return {score, options.data.empty() ? ScoredText(all, source.tokenizer.get(), ends).digest : 0};
}

Evaluation prepare_task(const EvalOptions& options, const ModelSource& source, int64_t context) {
  if (!source.tokenizer)
    refuse("{} needs a tokenizer, and {} has none", options.task, source.folder.string());
  if (options.data.empty()) refuse("{} needs its examples in --data", options.task);
  const bool is_lambada = options.task == "lambada";
  const auto parse = [&](const Json& record) {
    return is_lambada ? parse_lambada(record.in_any_case(options.data_rules.text_field))
           : options.task == "choices" ? parse_choices(record)
                                       : parse_hellaswag(record);
  };
  DataRules rules = options.data_rules;
  rules.split_names = SplitNames::none;
  const std::vector<Question> questions = read_questions(files_in(find_data(options.data, rules)),
                                                         options.limit.value_or(INT64_MAX), parse);
  if (questions.empty()) refuse("{} has no examples", options.data[0]);
  const int32_t bos = opening_token(options.data_rules, source);
  return {[=](const LanguageModel& model, Divergence* divergence) {
    const TaskScores found =
        score_questions(model, *source.tokenizer, questions, context, bos, divergence);
    check_scored(found.perplexity, source.folder);
    const int64_t count = std::ssize(questions);
    const double accuracy = is_lambada ? found.greedy_accuracy : found.accuracy;
    Scores scores{{{"accuracy", accuracy},
                   is_lambada ? Score{"perplexity", found.perplexity}
                              : Score{"accuracy_norm", found.accuracy_norm},
                   {"examples", static_cast<double>(count), true},
                   {"accuracy_stderr", standard_error(accuracy, count)}}};
    if (!is_lambada)
      scores.all.push_back({"accuracy_norm_stderr", standard_error(found.accuracy_norm, count)});
    return scores;
  }};
}

/// Of a task on pairs or prompts; nothing if it is not one.
std::optional<Evaluation> prepare_feedback(EvalOptions options, ModelSource source,
                                           const ModelSource* data_run) {
  const bool generates = options.task == "generate", is_own = options.data.empty();
  if (!generates && (options.reward.is_set() || options.max_new_tokens || !options.replies.empty()))
    refuse("a reward, max_new_tokens and replies are for --task generate");
  if (!generates && options.task != "loss") return std::nullopt;
  const int64_t context = options.context.value_or(source.spec.context);
  const auto [spec, run] = data_to_score(options, source, data_run, context);
  const std::string objective = is_own ? run.value_of("objective") : "";
  const bool has_prompts = objective == "grpo" || (is_own && run.rollouts_bytes > 0);
  if (!generates && has_prompts)
    refuse("the run in {} has only prompts; give --task generate, or --data",
           source.folder.string());
  const auto first = is_own || generates ? std::nullopt : first_record(spec);
  const bool has_pairs =
      objective == "dpo" || (first && is_pair(*first) && spec.data_rules.completion_field.empty());
  if (!generates && !has_pairs) return std::nullopt;

  const bool is_held_out = options.split == "val" || (options.split == "auto" && is_own);
  RecordChoice records{spec, "", !is_held_out, options.split != "train"};
  if (is_own && data_run == nullptr && has_prompts == generates)
    records.saved = run.data_fingerprint;
  source.tokenizer = with_chat_template(source.tokenizer, options.chat_template);
  Evaluation evaluation{.compares_pairs = !generates};
  if (is_own) evaluation.text = records.digest();
  if (!generates) {
    evaluation.score = [score = prepare_pairs(options, source, records)](const LanguageModel& model,
                                                                         Divergence* other) {
      return score(model, other != nullptr ? &other->reference : nullptr);
    };
    return evaluation;
  }
  if (!options.reference.empty())
    refuse("the task generate takes no reference; repeat -m to compare");
  records.data.block_size = context;
  options.reward.adopt_function();
  // A checkpoint may come from anyone, so its reward_command is never taken.
  if (const std::string own = run.value_of("reward");
      has_prompts && !options.reward.is_set() && own != "function")
    options.reward.reward = own;
  if (options.reward.answer_field.empty())
    options.reward.answer_field =
        has_prompts ? run.value_of("answer_field") : RewardSpec().answer_field;
  if (has_prompts && !options.max_new_tokens)
    options.max_new_tokens =
        Json::parse(run.value_of("max_new_tokens"), "max_new_tokens").integer(1, INT32_MAX);
  evaluation.rules =
      fmt::format("--reward {} --answer-field {} --max-new-tokens {}", options.reward.reward,
                  options.reward.answer_field, options.max_new_tokens.value_or(kUsualNewTokens));
  evaluation.score = [score = prepare_generation(options, source, records)](
                         const LanguageModel& model, Divergence* /*none*/) { return score(model); };
  return evaluation;
}

/// The model that `reference` names, if it names one.
class Reference {
 public:
  /// It measures what the other's types lose, so it takes only the place to run from `runtime`.
  Reference(const std::string& name, const Runtime& runtime)
      : runtime_{.device = runtime.device,
                 .dtype = "float32",
                 .threads = runtime.threads,
                 .tensor_parallel = runtime.tensor_parallel,
                 .pipeline_parallel = runtime.pipeline_parallel} {
    if (name.empty()) return;
    const bool is_whole = is_present(find_model(name, ModelPart::config) / "config.json");
    source_.emplace(name, is_whole ? "" : runtime.base_model);
  }

  /// `model`, with a context that both have. Refuses one whose ids mean something else.
  ModelSource matched(ModelSource model, std::optional<int64_t> context) const {
    if (!source_) return model;
    const auto &own = source_->tokenizer, &other = model.tokenizer;
    if (own && other && own->fingerprint() != other->fingerprint())
      refuse(
          "{} and {} have different tokenizers, so their predictions do not compare; leave out "
          "--reference, and compare bits_per_byte",
          model.name, source_->name);
    // Embeddings may be padded to different sizes.
    const auto [fewer, more] = std::minmax(model.spec.vocab_size, source_->spec.vocab_size);
    if (fewer != more && !(own && other && own->size() <= fewer)) {
      refuse("{} has {} ids and {} has {}, so their predictions do not compare", model.name,
             model.spec.vocab_size, source_->name, source_->spec.vocab_size);
    }
    if (context > source_->spec.context)
      refuse("context is {}, but that of {} is {}", *context, source_->name, source_->spec.context);
    model.spec.context = std::min(model.spec.context, source_->spec.context);
    model.spec.vocab_size = fewer;
    return model;
  }

  /// The evaluation's scores, and then those of the comparison. It loads the weights if need be.
  Scores score(const Evaluation& evaluation, const LoadedModel& scored) {
    const LanguageModel& model = *scored.network;
    if (!source_) return evaluation.score(model, nullptr);
    // On pairs it must round as the model does, or the difference would pass for a preference.
    if (evaluation.compares_pairs) {
      const Precision& precision = model.base().store().precision();
      const bool rounds = precision.rounds_products || precision.activations != DType::float32;
      runtime_.dtype = rounds ? "bfloat16" : "float32";
      if (runtime_.weights != scored.runtime.weights) loaded_.reset();
      runtime_.weights = scored.runtime.weights;
      runtime_.rounds_as_training = scored.runtime.rounds_as_training;
    }
    if (!loaded_) loaded_.emplace(*source_, runtime_, false);
    Divergence sums{*loaded_->network};
    Scores scores = evaluation.score(model, &sums);
    if (sums.tokens == 0) return scores;
    check_scored(sums.kl, source_->folder);
    const auto tokens = static_cast<double>(sums.tokens);
    scores.all.push_back({"kl_divergence", sums.kl / tokens});
    scores.all.push_back({"top1_agreement", static_cast<double>(sums.agreed) / tokens});
    return scores;
  }

 private:
  Runtime runtime_;
  std::optional<ModelSource> source_;
  std::optional<LoadedModel> loaded_;
};

Evaluation prepare_evaluation(const EvalOptions& options, const ModelSource& model,
                              const Reference& reference, const ModelSource* data_run = nullptr) {
  if (options.context > model.spec.context)
    refuse("context is {}, but that of {} is {}", *options.context, model.name, model.spec.context);
  const ModelSource source = reference.matched(model, options.context);
  if (const auto feedback = prepare_feedback(options, source, data_run)) return *feedback;
  const int64_t context = options.context.value_or(std::min(source.spec.context, kDefaultContext));
  return options.task == "loss" ? prepare_loss(options, source, data_run, context)
                                : prepare_task(options, source, context);
}

}  // namespace

void EvalOptions::add_options(Options& options) {
  const Heading sources(options, "Data");
  options.add("data", &data, "what to score [a run's own data]").alias("dataset").not_empty();
  add_data_options(data_rules, options);
  add_conversation_options(data_rules, chat_template, options);
  const Heading scoring(options, "Scoring");
  options.add("task", &task, "how to score")
      .one_of({"loss", "lambada", "hellaswag", "choices", "generate"});
  options.add("reference", &reference, "a model to measure the divergence from");
  options.add("split", &split, "for loss; auto is all of --data, or a run's val")
      .one_of({"auto", "all", "train", "val"});
  options.add("limit", &limit, "at most this many examples, or for loss, tokens").at_least(1);
  options.add("context", &context, "inputs in a window [the model's, at most 2048]").at_least(1);
  options.add("stride", &stride, "between the starts of windows [context]").at_least(1);
  reward.add_options(options);
  const Heading rewards(options, "Rewards");
  options.add("max_new_tokens", &max_new_tokens, "tokens in a reply [512, or the run's]")
      .between(1, INT32_MAX);
  options.add("replies", &replies, "a file to keep them in, with their rewards").not_empty();
}

Scores evaluate_loaded(const LoadedModel& model, const EvalOptions& options) {
  const ComputeScope compute(model.runtime);
  Reference reference(options.reference, model.runtime);
  return reference.score(prepare_evaluation(options, model.source, reference), model);
}

void evaluate_each(const std::vector<std::string>& names, const EvalOptions& options,
                   const Runtime& runtime, const std::function<void(size_t, const Scores&)>& use) {
  const ThreadScope threads(runtime);
  if (names.size() > 1 && !options.replies.empty())
    refuse("replies holds those of one model; name only one");
  Reference reference(options.reference, runtime);
  std::vector<std::pair<ModelSource, Evaluation>> jobs;
  std::vector<ModelSource> sources;
  sources.reserve(names.size());
  for (const std::string& name : names) sources.emplace_back(name, runtime.base_model);
  for (const ModelSource& given : sources) {
    ModelSource source = given;
    const ModelSource* data_run =
        options.data.empty() ? run_with_data_for(given, sources) : nullptr;
    if (data_run != nullptr) adopt_template_of(*data_run, source);
    jobs.emplace_back(source, prepare_evaluation(options, source, reference, data_run));
    const auto& [first, its_evaluation] = jobs.front();
    if (jobs.back().second.text != its_evaluation.text) {
      refuse("{} and {} hold out different text, so their scores do not compare; give --data",
             first.name, source.name);
    }
    if (jobs.back().second.rules != its_evaluation.rules) {
      refuse("{} and {} are scored by different rules; give one set of them, such as {}",
             first.name, source.name, its_evaluation.rules);
    }
    if (options.task == "loss" && source.tokenizer && first.tokenizer &&
        source.tokenizer->fingerprint() != first.tokenizer->fingerprint())
      note_once("note: the models' tokenizers differ, so compare bits_per_byte, not loss");
  }
  const ComputeScope compute(runtime);
  for (size_t i = 0; i < jobs.size(); ++i) {
    const auto& [source, evaluation] = jobs[i];
    Runtime own = runtime;
    own.rounds_as_training = evaluation.compares_pairs;  // Rounding could outweigh a small margin.
    use(i, reference.score(evaluation, LoadedModel(source, own, false)));
  }
}

}  // namespace backspool
