#include "runs/training/run_folder.h"

#include <unistd.h>

#include <array>
#include <cmath>
#include <cstdlib>

#include "framework/checkpoints/checkpoint.h"
#include "framework/core/reporting.h"
#include "framework/io/json_writer.h"
#include "runs/settings/config_file.h"
#include "runs/training/samples.h"

namespace backspool {
namespace {

constexpr const char* kLock = ".lock";
constexpr const char* kRollouts = "rollouts.jsonl";
constexpr std::string_view kMark = "# Written by Backspool: every key of this run, resolved.\n";
/// In the order of their removal. config.yaml marks the others as ours, so it goes last.
constexpr std::array kFiles = {"result.json",   "samples.txt", "loss.svg",
                               "metrics.jsonl", "log.txt",     "config.yaml"};

std::vector<fs::path> checkpoints_in(const fs::path& out_dir) {
  std::vector<fs::path> folders = {out_dir / "last", out_dir / "best"};
  for (const auto& [step, folder] : RunFolder::kept_models(out_dir)) folders.push_back(folder);
  return folders;
}

bool has_own_samples(const fs::path& out_dir) {
  const fs::path file = out_dir / "samples.txt";
  return fs::exists(out_dir / "result.json") ||
         (fs::is_regular_file(file) &&
          kSampleHeading.starts_with(File::open(file).read(kSampleHeading.size())));
}

bool has_own_rollouts(const fs::path& out_dir) {
  constexpr std::string_view kStart = R"({"iter": 0, "prompt_ids": )";
  const fs::path file = out_dir / kRollouts;
  return fs::is_regular_file(file) && kStart.starts_with(File::open(file).read(kStart.size()));
}

std::string metrics_text(const std::vector<Metric>& metrics) {
  std::string text;
  for (const auto& [name, value] : metrics) text += fmt::format(", {} {:.4g}", name, value);
  return text;
}

std::string line_with(JsonValue line, const std::vector<Metric>& metrics) {
  for (const auto& [name, value] : metrics) line[name] = value;
  return json_line(line);
}

bool holds_run(const fs::path& folder) {
  return (fs::is_regular_file(folder / "config.yaml") &&
          File::open(folder / "config.yaml").read(kMark.size()) == kMark) ||
         is_checkpoint(current_version(folder / "last"));
}

fs::path with_config(const Plan& plan) {
  fs::path folder = expand_home(plan.config.out_dir);
  for (const fs::path& checkpoint : checkpoints_in(folder)) recover_checkpoint(checkpoint);
  if (!plan.resumed) RunFolder::clear(folder, plan.config.overwrite);
  TrainConfig recorded = plan.config;
  recorded.overwrite = false;  // Running the file again must not destroy the run.
  recorded.resume = "false";
  write_file(folder / "config.yaml", std::string(kMark) + to_yaml(recorded.settings()));
  return folder;
}

bool is_writable(const fs::path& path) { return access(path.c_str(), W_OK) == 0; }

File cut_to(const fs::path& path, int64_t bytes) {
  // A log that is read-only, or that an archive shares, gives way to a copy.
  if (fs::exists(path) && (!is_writable(path) || fs::hard_link_count(path) > 1))
    write_file(path, File::open(path).read(bytes));
  File file = File::edit(path);
  file.resize(std::min(file.size(), bytes));
  return file;
}

}  // namespace

bool FolderLock::has_been_swept() const {
  return fs::exists(folder_ / kLock) && !holds_run(folder_);
}

FolderLock::FolderLock(fs::path folder) : folder_(std::move(folder)) {
  if (fs::exists(folder_ / kLock)) acquire();
}

void FolderLock::acquire() {
  if (!Group::world().is_first()) return;
  const fs::path lock = folder_ / kLock;
  if (file_) {
    std::error_code gone;
    if (fs::equivalent(fmt::format("/proc/self/fd/{}", file_->descriptor()), lock, gone)) return;
    fail("{} has been moved or removed; go on under its new name", folder_.string());
  }
  make_folder(folder_);
  if (!is_writable(folder_)) {
    refuse("out_dir {} is read-only; make it writable, or choose another out_dir",
           folder_.string());
  }
  file_ = fs::exists(lock) && !is_writable(lock) ? File::open(lock) : File::edit(lock);
  if (!file_->try_lock())
    refuse("{} is in use by another run; wait for it, or choose another out_dir", folder_.string());
}

void History::draw(const fs::path& file) const {
  if (!rewards.empty()) {
    std::vector<Point> greedy = validation;
    for (Point& point : greedy) point.y = 0 - point.y;
    const Plot plot{
        .title = "Reward",
        .x_label = "Updates",
        .y_label = "Mean reward",
        .series = {{.name = "each update", .points = rewards, .style = Series::Style::line},
                   {.name = "validation, greedy", .points = greedy, .color = 1}}};
    return write_file(file, plot.svg());
  }
  const Plot plot{
      .title = "Loss",
      .x_label = "Updates",
      .y_label = is_cross_entropy ? "Cross-entropy (nats a token)" : "Loss (nats)",
      .series = {{.name = "each batch", .points = batches, .style = Series::Style::faint},
                 {.name = "training", .points = train, .color = 0},
                 {.name = "validation", .points = validation, .color = 1}}};
  write_file(file, plot.svg());
}

History History::read(const fs::path& out_dir) {
  History history;
  if (!fs::exists(out_dir / "metrics.jsonl")) return history;
  try {
    for_each_json_line(out_dir / "metrics.jsonl", [&](const Json& line) {
      if (line["iter"]) history.batches.push_back({line["iter"].number(), line["loss"].number()});
      if (line["reward"])
        history.rewards.push_back({line["iter"].number(), line["reward"].number()});
      if (line["train_loss"])
        history.train.push_back({line["step"].number(), line["train_loss"].number()});
      if (line["val_loss"])
        history.validation.push_back({line["step"].number(), line["val_loss"].number()});
      if (const Json accuracy = line["val_reward_accuracy"])
        history.accuracies.push_back({line["step"].number(), accuracy.number()});
      return true;
    });
  } catch (const InputError& error) {  // A plot is no reason to stop a run.
    note("note: plots end early, because {}", error.what());
  }
  return history;
}

LogEntry::LogEntry(const StepMetrics& m)
    : text(fmt::format(
          "iter {}: loss {:.4f}, time {:.2f}ms, {}lr {:.3e}, grad norm {:.4f}, {:.0f} tokens/s{}\n",
          m.iter, m.loss, m.seconds * 1e3,
          m.mfu > 0 ? fmt::format("mfu {:.2f}%, ", m.mfu * 100) : "", m.learning_rate, m.grad_norm,
          m.tokens_per_s, metrics_text(m.others))),
      json(line_with({{"iter", m.iter},
                      {"loss", decimal(m.loss)},
                      {"grad_norm", decimal(m.grad_norm)},
                      {"lr", m.learning_rate},
                      {"tokens_per_s", decimal(static_cast<float>(m.tokens_per_s))}},
                     m.others)) {}

LogEntry::LogEntry(const EvaluationMetrics& m)
    : json(line_with({{"step", m.step}, {"train_loss", m.train_loss}, {"val_loss", m.val_loss}},
                     m.others)) {
  std::string figures =
      std::isnan(m.train_loss) ? "" : fmt::format(", train loss {:.4f}", m.train_loss);
  if (!std::isnan(m.val_loss)) figures += fmt::format(", val loss {:.4f}", m.val_loss);
  figures += metrics_text(m.others);
  text = fmt::format("step {}: {}\n", m.step,
                     figures.empty() ? "nothing is held out" : figures.substr(2));
}

void RunFolder::check_absent(const fs::path& path) {
  if (fs::exists(path))
    refuse("{} was not written by Backspool; move it, or choose another out_dir", path.string());
}

void RunFolder::check(const Plan& plan) {
  const TrainConfig& config = plan.config;
  const fs::path folder = expand_home(config.out_dir);
  if (fs::exists(folder) && !fs::is_directory(folder))
    refuse("out_dir {} is a file, not a folder", config.out_dir);
  if (config.sample_interval > 0 && !has_own_samples(folder)) check_absent(folder / "samples.txt");
  if (config.objective.draws_replies && !has_own_rollouts(folder)) check_absent(folder / kRollouts);
  if (plan.resumed) return;
  if (config.lora_rank > 0 && plan.model.folder.empty())
    refuse("lora_rank needs a model to adapt; name one with init_from");
  if (!holds_run(folder)) {
    for (const char* name :
         {"config.yaml", "log.txt", "metrics.jsonl", "loss.svg", "best", "last"}) {
      if (fs::is_regular_file(folder / name) || holds_model(folder / name))
        check_absent(folder / name);
    }
    return;
  }
  if (!config.overwrite && config.resume != "auto") {
    refuse(
        "out_dir {} already holds a run; add --resume to continue it, or --overwrite to replace it",
        config.out_dir);
  }
  for (const fs::path& source : {plan.model.folder, plan.model.base_folder}) {
    if (source.empty() || !fs::equivalent(source / "..", folder)) continue;
    refuse("init_from is inside out_dir {}, which would be replaced; choose another out_dir",
           config.out_dir);
  }
  for (const fs::path& source : {plan.frozen.folder, plan.frozen.base_folder}) {
    if (source.empty() || !fs::equivalent(source / "..", folder)) continue;
    refuse("the {} is inside out_dir {}, which would be replaced; choose another out_dir",
           config.objective.frozen_key(), config.out_dir);
  }
}

std::map<int64_t, fs::path> RunFolder::kept_models(const fs::path& out_dir) {
  std::map<int64_t, fs::path> models;
  std::error_code missing;
  for (const fs::path& entry : fs::directory_iterator(out_dir, missing)) {
    const std::string name = entry.stem();
    if (!name.starts_with("step_")) continue;
    const int64_t step = std::strtoll(name.c_str() + 5, nullptr, 10);
    const bool is_ours = entry.extension().string().starts_with(".being-") ||
                         (!entry.has_extension() && is_checkpoint(entry));
    if (is_ours && name == fmt::format("step_{}", step)) models[step] = out_dir / name;
  }
  return models;
}

void RunFolder::clear(const fs::path& out_dir, bool overwrite) {
  if (!holds_run(out_dir)) return;
  const bool has_samples = has_own_samples(out_dir);
  for (const fs::path& folder : checkpoints_in(out_dir)) {
    if (overwrite) remove_checkpoint(folder);
    set_aside(folder);
  }
  EventWriter::clear(out_dir);
  if (has_own_rollouts(out_dir)) fs::remove(out_dir / kRollouts);
  for (const std::string_view name : kFiles) {
    if (has_samples || name != "samples.txt") fs::remove(out_dir / name);
  }
}

RunFolder::RunFolder(const Plan& plan)
    : path_(with_config(plan)),
      log_(cut_to(path_ / "log.txt", plan.resumed ? plan.resumed->log_bytes : 0)),
      metrics_(cut_to(path_ / "metrics.jsonl", plan.resumed ? plan.resumed->metrics_bytes : 0)),
      history_(History::read(path_)) {
  history_.is_cross_entropy = plan.config.objective.is_next_token();
  if (plan.config.objective.draws_replies)
    rollouts_ = cut_to(path_ / kRollouts, plan.resumed ? plan.resumed->rollouts_bytes : 0);
  if (plan.config.tensorboard) events_.emplace(path_);
}

void RunFolder::log(const StepMetrics& metrics) {
  history_.batches.push_back({static_cast<double>(metrics.iter), metrics.loss});
  for (const auto& [name, value] : metrics.others) {
    if (name == "reward") history_.rewards.push_back({static_cast<double>(metrics.iter), value});
  }
  write(LogEntry(metrics));
  observer().on_step(metrics);
}

void RunFolder::log(const EvaluationMetrics& metrics) {
  const auto step = static_cast<double>(metrics.step);
  if (!std::isnan(metrics.train_loss)) history_.train.push_back({step, metrics.train_loss});
  if (!std::isnan(metrics.val_loss)) history_.validation.push_back({step, metrics.val_loss});
  write(LogEntry(metrics));
  observer().on_evaluation(metrics);
}

void RunFolder::log(const std::string& remark) {
  log_.append(remark + "\n");
  note("{}", remark);
}

void RunFolder::add_rollouts(std::string_view lines) const {
  if (rollouts_) rollouts_->append(lines);
}

void RunFolder::add_sample(const OutDir& folder, const std::string& sample) {
  folder.update("samples.txt", [&](const fs::path& path) {
    // The file is replaced, so that not even a kill leaves part of a sample.
    const std::string earlier = is_present(path) ? read_file(path) : "";
    const std::string heading = sample.substr(0, sample.find('\n'));
    if (earlier.find(heading) == std::string::npos) write_file(path, earlier + sample);
  });
}

void RunFolder::write(const LogEntry& entry) {
  log_.append(entry.text);
  metrics_.append(entry.json);
  if (events_) events_->write(entry.json);
}

void RunFolder::sync(RunState& state) const {
  log_.sync();
  metrics_.sync();
  state.log_bytes = log_.size();
  state.metrics_bytes = metrics_.size();
  if (!rollouts_) return;
  rollouts_->sync();
  state.rollouts_bytes = rollouts_->size();
}

void RunFolder::draw(const OutDir& folder) const {
  folder.update("loss.svg", [&](const fs::path& path) { history_.draw(path); });
}

}  // namespace backspool
