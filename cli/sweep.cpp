#include <fmt/ranges.h>

#include "cli/commands.h"
#include "cli/sweeps/results.h"
#include "cli/training/memory.h"
#include "cli/training/run.h"
#include "framework/core/console.h"
#include "framework/core/interrupt.h"
#include "offload/fpga/cards.h"

namespace backspool::cli {
namespace {

/// Refuses a folder whose run had another config or other data. Where a run ran, and with how much
/// memory, may change.
void check_folder(const SweepRun& run) {
  Plan plan = run.plan;
  plan.config.resume = "auto";
  plan.config.runtime.find();
  if (plan.config.offload == "fpga")
    const offload::Xclbin found(plan.config.offload_settings().xclbin);
  RunFolder::check(plan);
  const fs::path saved = fs::path(plan.config.out_dir) / "config.yaml";
  if (plan.config.overwrite || !fs::exists(saved)) return;
  check_unchanged(
      read_config_file(saved).settings, plan.config,
      [](const Option& key) { return key.group != kLocal; },
      "restore it, choose another out_dir, or add --overwrite");
  const std::string earlier = Outcome::read(plan.config.out_dir).data_fingerprint;
  if (earlier.empty() || earlier == plan.data.fingerprint()) return;
  refuse(
      "the dataset {} has changed since the run in {}; restore it, choose another out_dir, or add "
      "--overwrite",
      plan.config.dataset[0], plan.config.out_dir);
}

void check_report(const fs::path& out_dir) {
  for (const char* name : {"results.csv", "report.md", "report.html", "curves.svg"}) {
    if (!fs::exists(out_dir / name)) continue;
    refuse("{} was not written by Backspool; move it, or choose another out_dir",
           (out_dir / name).string());
  }
}

std::string fingerprint_of(const GenerationRequest& request) {
  const auto& [penalty, temperature, top_k, top_p, seed] = request.sampling;
  const auto all = std::tie(request.prompt, request.max_new_tokens, request.samples,
                            request.stop_tokens, penalty, temperature, top_k, top_p, seed);
  return fmt::format("{:016x}", checksum(fmt::format("{}", all)));
}

void write_samples(const SweepRun& run, Outcome& outcome) {
  const TrainConfig& config = run.plan.config;
  outcome.sampling_fingerprint = fingerprint_of(run.sampling);
  const fs::path folder = config.out_dir;
  if (!fs::exists(folder / "best") && !fs::exists(folder / "last")) return;
  Device& device = config.runtime.open();
  const ModelSource source(config.out_dir);
  const auto model = source.load(device, config.runtime.arithmetic(device.info(), true));
  SampleText text(source.tokenizer.get(), run.sampling);
  outcome.samples.clear();
  for (const Continuation& sample : Generator(*model, run.sampling).run().samples)
    outcome.samples.push_back(text.prompt() + text.whole(sample.ids));
  write_file(folder / "samples.txt",
             fmt::format("{}\n", fmt::join(outcome.samples, kSampleSeparator)));
}

void carry_out(const SweepRun& run, DataLoader& loader) {
  const TrainConfig& config = run.plan.config;
  FolderLock lock(config.out_dir);
  lock.acquire();
  if (config.overwrite) RunFolder::clear(config.out_dir, true);
  Outcome earlier = Outcome::read(config.out_dir);
  if (earlier.status == Outcome::kFinished &&
      earlier.sampling_fingerprint != fingerprint_of(run.sampling)) {
    write_samples(run, earlier);
    earlier.write(config.out_dir);
  }
  if (earlier.status == Outcome::kFinished || earlier.status == Outcome::kDiverged)
    return note("skipped: it has ended before ({})", earlier.status);

  Device& device = config.runtime.open();
  Settings settings = run.settings;
  settings.push_back({"resume", {"auto"}});
  const Plan plan = plan_run(settings, loader);
  Outcome outcome{.status = Outcome::kFinished, .device = device.info().model};
  try {
    check_memory(config, plan.model.spec, device.info());
    check_disk(plan);
    const RunState state = run_training(plan, lock, Echo::notes);
    const Stopwatch watch;
    write_samples(run, outcome);
    outcome.tokens_per_s = static_cast<double>(state.step) *
                           static_cast<double>(config.batching().tokens()) / state.step_seconds;
    outcome.seconds = state.seconds + watch.seconds();
  } catch (const Diverged& error) {
    outcome = {Outcome::kDiverged, error.what(), outcome.device};
  } catch (const OutOfMemory& error) {
    outcome = {Outcome::kOutOfMemory, error.what(), outcome.device};
  }
  if (!outcome.message.empty()) note("{}", outcome.message);
  outcome.data_fingerprint = plan.data.fingerprint();
  outcome.write(config.out_dir);
  device.trim();
  if (const int signal = DeferredSignals::received())
    throw Interrupted("interrupted; run the sweep again to go on", signal);
}

void print_summary(const Sweep& sweep, const std::vector<RunResult>& results, bool json) {
  const Table table = results_table(sweep, results);
  for (size_t r = json ? 1 : 0; r < table.size(); ++r) {
    JsonObject object;
    std::string line;
    for (size_t c = 0; c < table[r].size(); ++c) {
      const std::string& cell = table[r][c];
      const bool is_text = c < sweep.keys.size() || c + 1 == table[r].size();
      object.add_raw(table[0][c], is_text ? json_string(cell) : cell.empty() ? "null" : cell);
      line += fmt::format("{:>{}}  ", cell, std::max<size_t>(table[0][c].size(), 9));
    }
    print_result(json ? object.line() : line.substr(0, line.size() - 2) + "\n");
  }
}

}  // namespace

void sweep_command(const Invocation& invocation) {
  const TrainArguments arguments = invocation.read_train_keys(1, 1);
  DataLoader loader;
  const Sweep sweep(expand_home(arguments.operands[0]), arguments.overrides, loader);
  FolderLock lock(sweep.out_dir);
  if (!lock.has_been_swept()) check_report(sweep.out_dir);
  for (const SweepRun& run : sweep.runs) check_folder(run);
  lock.acquire();

  std::vector<RunResult> results;
  for (const SweepRun& run : sweep.runs) {
    note("run {} of {}: {}", results.size() + 1, sweep.runs.size(), run.name);
    carry_out(run, loader);
    results.emplace_back(run);
    write_file(sweep.out_dir / "results.csv", to_csv(results_table(sweep, results)));
  }
  report_on(sweep, results).write(sweep.out_dir);
  print_summary(sweep, results, arguments.json);
  note("the report is {}", (sweep.out_dir / "report.html").string());
}

}  // namespace backspool::cli
