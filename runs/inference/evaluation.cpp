#include "runs/inference/evaluation.h"

#include <cmath>
#include <numbers>

#include "framework/core/reporting.h"
#include "framework/engine/evaluator.h"
#include "framework/engine/tasks.h"
#include "runs/settings/data_keys.h"
#include "runs/training/data.h"
#include "runs/training/run_state.h"

namespace backspool {
namespace {

constexpr int64_t kDefaultContext = 2048;

TokenStream tokens_to_score(const EvalOptions& options, const ModelSource& source) {
  const bool is_run = fs::exists(source.folder / RunState::kFile);
  if (options.data.empty() && !is_run)
    refuse("{} is not a run with data of its own; give --data", source.folder.string());
  const RunState state = is_run ? RunState::read(source.folder) : RunState();
  TrainConfig config = is_run ? TrainConfig::from(state.config) : TrainConfig();
  if (!options.data.empty()) {
    config.dataset = options.data;
    config.val_dataset.clear();
    config.data_rules = options.data_rules;
    config.data_rules.ends_lone_text = options.split == "train" || options.split == "val";
  }
  const TrainingData data =
      DataLoader().load(config, source.tokenizer.get(), source.spec.vocab_size);
  if (options.data.empty() && !data.has_fingerprint(state.data_fingerprint)) {
    refuse("the dataset {} has changed since {} was saved; restore it, or give --data",
           config.dataset[0], source.folder.string());
  }
  if (options.split == "train") return data.train;
  if (options.split == "val" || (options.split == "auto" && options.data.empty())) {
    if (data.validation.size() == 0)
      refuse("the run in {} has no validation split; give --data", source.folder.string());
    return data.validation;
  }
  TokenStream all = data.train;
  all.append(data.validation);
  return all;
}

/// The length of the text that the tokens stand for.
int64_t bytes_of(const TokenStream& tokens, const Tokenizer& tokenizer) {
  int64_t bytes = 0;
  std::vector<int32_t> ids;
  for (int64_t first = 0; first < tokens.size(); first += std::ssize(ids)) {
    ids.resize(std::min<int64_t>(tokens.size() - first, 1 << 16));
    tokens.read(first, ids);
    for (const int32_t id : ids) bytes += std::ssize(tokenizer.bytes_of(id));
  }
  return bytes;
}

void check_scored(double figure, const fs::path& model) {
  require(!std::isnan(figure), "{} gives a loss that is not a number; its weights may be damaged",
          model.string());
}

Evaluation prepare_loss(const EvalOptions& options, const ModelSource& source, int64_t context) {
  const int64_t stride = options.stride.value_or(context);
  if (stride > context)
    refuse("stride is {}, which would skip tokens; the context is {}", stride, context);
  TokenStream tokens = tokens_to_score(options, source);
  if (options.limit && *options.limit < tokens.size()) tokens = tokens.slice(0, *options.limit + 1);
  if (tokens.size() < 2) refuse("the data has {} tokens, and a loss needs 2", tokens.size());
  const int64_t predicted = tokens.size() - 1;
  const int64_t bytes =
      source.tokenizer ? bytes_of(tokens.slice(1, predicted), *source.tokenizer) : 0;
  return [=, folder = source.folder](const LanguageModel& model) {
    const double loss = mean_loss(model, tokens, context, stride);
    check_scored(loss, folder);
    const auto count = static_cast<double>(predicted);
    Scores scores{{{"loss", loss}, {"perplexity", std::exp(loss)}, {"tokens", count, true}}};
    if (bytes > 0)
      scores.all.push_back(
          {"bits_per_byte", loss * count / std::numbers::ln2 / static_cast<double>(bytes)});
    return scores;
  };
}

Evaluation prepare_task(const EvalOptions& options, const ModelSource& source, int64_t context) {
  if (!source.tokenizer)
    refuse("{} needs a tokenizer, and {} has none", options.task, source.folder.string());
  if (options.data.size() != 1) refuse("{} needs one JSON Lines file in --data", options.task);
  const std::vector<DataFile> files = files_in(find_data(options.data, options.data_rules));
  if (files.size() != 1)
    refuse("{} names {} files, and {} needs one", options.data[0], files.size(), options.task);
  const bool is_lambada = options.task == "lambada";
  const std::vector<Question> questions = (is_lambada ? read_lambada : read_hellaswag)(
      files[0].path, options.limit.value_or(INT64_MAX));
  return [=](const LanguageModel& model) -> Scores {
    const TaskScores scores = score_questions(model, *source.tokenizer, questions, context);
    check_scored(scores.perplexity, source.folder);
    const Score examples{"examples", static_cast<double>(questions.size()), true};
    if (is_lambada)
      return {{{"accuracy", scores.greedy_accuracy}, {"perplexity", scores.perplexity}, examples}};
    return {{{"accuracy", scores.accuracy}, {"accuracy_norm", scores.accuracy_norm}, examples}};
  };
}

}  // namespace

void EvalOptions::add_options(Options& options) {
  options.add("data", &data, "what to score [a run's own data]").alias("dataset");
  add_data_options(data_rules, options);
  options.add("task", &task, "how to score").one_of({"loss", "lambada", "hellaswag"});
  options.add("split", &split, "for loss; auto is all of --data, or a run's val")
      .one_of({"auto", "all", "train", "val"});
  options.add("limit", &limit, "at most this many examples, or for loss, tokens").at_least(1);
  options.add("context", &context, "inputs in a window [the model's, at most 2048]").at_least(1);
  options.add("stride", &stride, "between the starts of windows [context]").at_least(1);
}

Evaluation prepare_evaluation(const EvalOptions& options, const ModelSource& source) {
  const int64_t context = options.context.value_or(std::min(source.spec.context, kDefaultContext));
  if (context > source.spec.context)
    refuse("context is {}, but that of {} is {}", context, source.name, source.spec.context);
  return (options.task == "loss" ? prepare_loss : prepare_task)(options, source, context);
}

void evaluate_each(const std::vector<std::string>& names, const EvalOptions& options,
                   const Runtime& runtime, const std::function<void(size_t, const Scores&)>& use) {
  const ThreadScope threads(runtime);
  std::vector<std::pair<ModelSource, Evaluation>> jobs;
  for (const std::string& name : names) {
    const ModelSource source(name);
    jobs.emplace_back(source, prepare_evaluation(options, source));
  }
  const ComputeScope compute(runtime);
  for (size_t i = 0; i < jobs.size(); ++i) {
    const auto& [source, evaluation] = jobs[i];
    use(i, evaluation(*LoadedModel(source, runtime, false).network));
  }
}

}  // namespace backspool
