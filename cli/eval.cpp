#include <cmath>
#include <numbers>

#include "cli/commands.h"
#include "cli/common/model_source.h"
#include "cli/training/data.h"
#include "cli/training/run_state.h"
#include "framework/core/console.h"
#include "framework/engine/evaluator.h"
#include "framework/engine/tasks.h"

namespace backspool::cli {
namespace {

constexpr int64_t kDefaultContext = 2048;

struct EvalOptions {
  std::vector<std::string> models, data;
  std::string task = "loss", split = "auto";
  std::optional<int64_t> limit, context, stride;
  Runtime runtime;
  bool json = false;
};

struct Figure {
  std::string name;
  double value;
  bool is_count = false;
};
using Figures = std::vector<Figure>;
/// The inputs are checked and ready, and only the model's weights are still to be loaded.
using Evaluation = std::function<Figures(const LanguageModel&)>;

TokenStream tokens_to_score(const EvalOptions& options, const ModelSource& source) {
  const bool is_run = fs::exists(source.folder / RunState::kFile);
  if (options.data.empty() && !is_run)
    refuse("{} is not a run with data of its own; give --data", source.folder.string());
  const RunState state = is_run ? RunState::read(source.folder) : RunState();
  TrainConfig config = is_run ? TrainConfig::from(state.config) : TrainConfig();
  if (!options.data.empty()) config.dataset = options.data, config.val_dataset.clear();
  const TrainingData data =
      DataLoader().load(config, source.tokenizer.get(), source.spec.vocab_size);
  if (options.data.empty() && data.fingerprint() != state.data_fingerprint) {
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
    Figures figures = {{"loss", loss}, {"perplexity", std::exp(loss)}, {"tokens", count, true}};
    if (bytes > 0)
      figures.push_back(
          {"bits_per_byte", loss * count / std::numbers::ln2 / static_cast<double>(bytes)});
    return figures;
  };
}

Evaluation prepare_task(const EvalOptions& options, const ModelSource& source, int64_t context) {
  if (!source.tokenizer)
    refuse("{} needs a tokenizer, and {} has none", options.task, source.folder.string());
  if (options.data.size() != 1) refuse("{} needs one JSON Lines file in --data", options.task);
  const std::vector<fs::path> files = find_data(options.data).files;
  if (files.size() != 1)
    refuse("{} names {} files, and {} needs one", options.data[0], files.size(), options.task);
  const bool is_lambada = options.task == "lambada";
  const std::vector<Question> questions =
      (is_lambada ? read_lambada : read_hellaswag)(files[0], options.limit.value_or(INT64_MAX));
  return [=](const LanguageModel& model) -> Figures {
    const TaskScores scores = score_questions(model, *source.tokenizer, questions, context);
    check_scored(scores.perplexity, source.folder);
    const Figure examples{"examples", static_cast<double>(questions.size()), true};
    if (is_lambada)
      return {{"accuracy", scores.greedy_accuracy}, {"perplexity", scores.perplexity}, examples};
    return {{"accuracy", scores.accuracy}, {"accuracy_norm", scores.accuracy_norm}, examples};
  };
}

void print_row(const EvalOptions& options, size_t index, const Figures& figures) {
  size_t width = 5;
  for (const std::string& name : options.models) width = std::max(width, name.size());
  JsonObject object = JsonObject().add("model", options.models[index]).add("task", options.task);
  std::string heading = fmt::format("{:<{}}", "model", width),
              row = fmt::format("{:<{}}", options.models[index], width);
  for (const auto& [name, value, is_count] : figures) {
    is_count ? object.add(name, static_cast<int64_t>(value)) : object.add(name, value);
    heading += fmt::format("  {:>13}", name);
    row += fmt::format("  {:>13.{}f}", value, is_count ? 0 : 4);
  }
  print_result(options.json ? object.line() : (index == 0 ? heading + "\n" : "") + row + "\n");
}

}  // namespace

void eval_command(const Invocation& invocation) {
  EvalOptions wanted;
  Options options;
  options.add("model", &wanted.models, "a model; repeat it to compare several")
      .alias("m")
      .alias("out_dir");
  options.add("data", &wanted.data, "what to score [a run's own data]").alias("dataset");
  options.add("task", &wanted.task, "how to score").one_of({"loss", "lambada", "hellaswag"});
  options.add("split", &wanted.split, "for loss; auto is all of --data, or a run's val")
      .one_of({"auto", "all", "train", "val"});
  options.add("limit", &wanted.limit, "at most this many examples, or for loss, tokens")
      .at_least(1);
  options.add("context", &wanted.context, "inputs in a window [the model's, at most 2048]")
      .at_least(1);
  options.add("stride", &wanted.stride, "between the starts of windows [context]").at_least(1);
  wanted.runtime.add_options(options);
  options.add("json", &wanted.json, "print a JSON object for each model");
  invocation.parse(options);
  if (wanted.models.empty()) refuse("name a model with -m");
  wanted.runtime.start_threads();

  std::vector<std::pair<ModelSource, Evaluation>> jobs;
  for (const std::string& name : wanted.models) {
    const ModelSource source(name);
    const int64_t context = wanted.context.value_or(std::min(source.spec.context, kDefaultContext));
    if (context > source.spec.context)
      refuse("context is {}, but that of {} is {}", context, name, source.spec.context);
    jobs.emplace_back(
        source, (wanted.task == "loss" ? prepare_loss : prepare_task)(wanted, source, context));
  }
  Device& device = wanted.runtime.open();
  for (size_t i = 0; i < jobs.size(); ++i) {
    const auto& [source, evaluate] = jobs[i];
    print_row(wanted, i,
              evaluate(*source.load(device, wanted.runtime.arithmetic(device.info(), false),
                                    wanted.runtime.inference_mesh(source.spec))));
    device.trim();
  }
}

}  // namespace backspool::cli
