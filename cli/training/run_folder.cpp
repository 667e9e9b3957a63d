#include "cli/training/run_folder.h"

#include <array>
#include <cmath>

#include "cli/common/config_file.h"
#include "framework/core/console.h"
#include "framework/engine/checkpoint.h"

namespace backspool::cli {
namespace {

constexpr const char* kLock = ".lock";
constexpr std::string_view kMark = "# Written by Backspool: every key of this run, resolved.\n";
/// In the order of their removal. config.yaml marks the others as ours, so it goes last.
constexpr std::array kFiles = {"result.json",   "samples.txt", "loss.svg",
                               "metrics.jsonl", "log.txt",     "config.yaml"};
constexpr std::array kCheckpoints = {"last", "best"};

bool holds_run(const fs::path& folder) {
  return (fs::is_regular_file(folder / "config.yaml") &&
          File::open(folder / "config.yaml").read(kMark.size()) == kMark) ||
         is_checkpoint(current_version(folder / "last"));
}

fs::path with_config(const Plan& plan) {
  fs::path folder = expand_home(plan.config.out_dir);
  if (!plan.resumed) RunFolder::clear(folder, plan.config.overwrite);
  TrainConfig recorded = plan.config;
  recorded.overwrite = false;  // Running the file again must not destroy the run.
  recorded.resume = "false";
  write_file(folder / "config.yaml", std::string(kMark) + to_yaml(recorded.settings()));
  return folder;
}

File cut_to(const fs::path& path, int64_t bytes) {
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
  if (file_ || !Group::world().is_first()) return;
  make_folder(folder_);
  file_ = File::edit(folder_ / kLock);
  if (!file_->try_lock())
    refuse("{} is in use by another run; wait for it, or choose another out_dir", folder_.string());
}

History History::read(const fs::path& out_dir) {
  History history;
  if (!fs::exists(out_dir / "metrics.jsonl")) return history;
  try {
    for_each_json_line(out_dir / "metrics.jsonl", [&](const Json& line) {
      if (line["iter"]) history.batches.push_back({line["iter"].number(), line["loss"].number()});
      if (line["train_loss"])
        history.train.push_back({line["step"].number(), line["train_loss"].number()});
      if (line["val_loss"])
        history.validation.push_back({line["step"].number(), line["val_loss"].number()});
      return true;
    });
  } catch (const InputError& error) {  // A plot is no reason to stop a run.
    note("note: plots end early, because {}", error.what());
  }
  return history;
}

void RunFolder::check(const Plan& plan) {
  const TrainConfig& config = plan.config;
  const fs::path folder = expand_home(config.out_dir);
  if (fs::exists(folder) && !fs::is_directory(folder))
    refuse("out_dir {} is a file, not a folder", config.out_dir);
  if (plan.resumed) return;
  if (!holds_run(folder)) {
    for (const char* name :
         {"config.yaml", "log.txt", "metrics.jsonl", "loss.svg", "best", "last"}) {
      if (fs::is_regular_file(folder / name) || fs::exists(folder / name / "config.json")) {
        refuse("{} was not written by Backspool; move it, or choose another out_dir",
               (folder / name).string());
      }
    }
    return;
  }
  if (!config.overwrite && config.resume != "auto") {
    refuse(
        "out_dir {} already holds a run; add --resume to continue it, or --overwrite to replace it",
        config.out_dir);
  }
  if (!plan.model.folder.empty() && fs::equivalent(plan.model.folder / "..", folder)) {
    refuse("init_from is inside out_dir {}, which would be replaced; choose another out_dir",
           config.out_dir);
  }
}

void RunFolder::clear(const fs::path& out_dir, bool overwrite) {
  if (!holds_run(out_dir)) return;
  const bool was_swept = fs::exists(out_dir / "result.json");
  for (const char* name : kCheckpoints) {
    if (overwrite) remove_checkpoint(out_dir / name);
    set_aside(out_dir / name);
  }
  for (const std::string_view name : kFiles) {
    if (was_swept || name != "samples.txt") fs::remove(out_dir / name);
  }
}

RunFolder::RunFolder(const Plan& plan, Echo echo)
    : path_(with_config(plan)),
      echo_(echo),
      log_(cut_to(path_ / "log.txt", plan.resumed ? plan.resumed->log_bytes : 0)),
      metrics_(cut_to(path_ / "metrics.jsonl", plan.resumed ? plan.resumed->metrics_bytes : 0)),
      history_(History::read(path_)) {}

void RunFolder::log_step(const StepReport& report, double rate, double tokens_per_s, double mfu) {
  history_.batches.push_back({static_cast<double>(report.iter), report.loss});
  write(fmt::format(
            "iter {}: loss {:.4f}, time {:.2f}ms, {}lr {:.3e}, grad norm {:.4f}, {:.0f} tokens/s\n",
            report.iter, report.loss, report.seconds * 1e3,
            mfu > 0 ? fmt::format("mfu {:.2f}%, ", mfu * 100) : "", rate, report.grad_norm,
            tokens_per_s),
        JsonObject()
            .add("iter", report.iter)
            .add("loss", report.loss)
            .add("grad_norm", report.grad_norm)
            .add("lr", rate)
            .add("tokens_per_s", static_cast<float>(tokens_per_s)));
}

void RunFolder::log_evaluation(int64_t step, double train_loss, double val_loss) {
  history_.train.push_back({static_cast<double>(step), train_loss});
  if (!std::isnan(val_loss)) history_.validation.push_back({static_cast<double>(step), val_loss});
  write(fmt::format("step {}: train loss {:.4f}{}\n", step, train_loss,
                    std::isnan(val_loss) ? "" : fmt::format(", val loss {:.4f}", val_loss)),
        JsonObject().add("step", step).add("train_loss", train_loss).add("val_loss", val_loss));
}

void RunFolder::write(const std::string& line, const JsonObject& metrics) {
  log_.append(line);
  metrics_.append(metrics.line());
  try {
    if (echo_ != Echo::notes) return print_result(echo_ == Echo::json ? metrics.line() : line);
  } catch (const Error& error) {  // That is no reason to lose the run.
    note("note: {}; see log.txt", error.what());
    echo_ = Echo::notes;
  }
  if (line.starts_with("step")) print_note(line.substr(0, line.size() - 1));
}

void RunFolder::sync(RunState& state) const {
  log_.sync();
  metrics_.sync();
  state.log_bytes = log_.size();
  state.metrics_bytes = metrics_.size();
}

void RunFolder::draw() const {
  const Plot plot{
      .title = "Loss",
      .x_label = "Updates",
      .y_label = "Cross-entropy (nats a token)",
      .series = {{.name = "each batch", .points = history_.batches, .style = Series::Style::faint},
                 {.name = "training", .points = history_.train, .color = 0},
                 {.name = "validation", .points = history_.validation, .color = 1}}};
  write_file(path_ / "loss.svg", plot.svg());
}

}  // namespace backspool::cli
