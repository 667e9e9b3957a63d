#include "runs/sweep.h"

#include <fmt/ranges.h>

#include "framework/core/reporting.h"
#include "framework/io/json.h"
#include "runs/generating/text_generator.h"
#include "runs/sweeps/earlier_run.h"
#include "runs/sweeps/results.h"
#include "runs/training/disk.h"
#include "runs/training/memory.h"
#include "runs/training/run.h"
#include "runs/training/samples.h"

namespace backspool {
namespace {

void check_report(const fs::path& out_dir) {
  for (const char* name : {"results.csv", "report.md", "report.html", "curves.svg"})
    RunFolder::check_absent(out_dir / name);
}

std::string fingerprint_of(const GenerationRequest& request) {
  const Sampling& s = request.sampling;
  std::string all = fmt::format(
      "{}", std::tie(request.prompt, request.max_new_tokens, request.samples, request.stop_tokens,
                     s.presence_penalty, s.temperature, s.top_k, s.top_p, s.seed));
  // Saved sweeps have fingerprints without these.
  const auto more =
      std::tie(s.min_p, s.repetition_penalty, s.frequency_penalty, request.stop_strings);
  if (more != std::tuple(0.0F, 1.0F, 0.0F, std::vector<std::string>()))
    all += fmt::format("{}", more);
  return fmt::format("{:016x}", checksum(all));
}

void stop_sweep_if_asked() {
  if (stop_requested()) throw Stopped("interrupted; run the sweep again to go on");
}

constexpr std::string_view kFinalHeading = "=== final ===\n";

/// What `sample_interval` has put in samples.txt.
std::string samples_of_steps(const fs::path& folder) {
  const std::string text =
      is_present(folder / "samples.txt") ? read_file(folder / "samples.txt") : "";
  return text.starts_with(kSampleHeading) ? text.substr(0, text.find(kFinalHeading)) : "";
}

void write_samples(const SweepRun& run, Outcome& outcome) {
  const TrainConfig& config = run.plan.config;
  outcome.sampling_fingerprint = fingerprint_of(run.sampling);
  const fs::path folder = config.out_dir;
  if (!fs::exists(folder / "best") && !fs::exists(folder / "last")) return;
  ModelSource source(config.out_dir, base_of(run));
  source.base_is_given = false;  // It may have moved, but not changed.
  const LoadedModel model(std::move(source), config.runtime);
  const std::string prompt = prompt_text(model.source.tokenizer.get(), run.sampling.prompt);
  const Completions drawn = generate(model, run.sampling);
  stop_sweep_if_asked();  // The samples may be cut short.
  outcome.samples.clear();
  for (const Completion& sample : drawn.samples) outcome.samples.push_back(prompt + sample.text);
  const std::string steps = samples_of_steps(folder);
  write_file(folder / "samples.txt",
             fmt::format("{}{}{}\n", steps, steps.empty() ? "" : kFinalHeading,
                         fmt::join(outcome.samples, kSampleSeparator)));
}

/// A plan knows only how long the replies may be.
int64_t tokens_in_rollouts(const fs::path& folder) {
  int64_t tokens = 0;
  for_each_json_line(folder / "rollouts.jsonl", [&](const Json& reply) {
    tokens += std::ssize(reply["prompt_ids"].items()) + std::ssize(reply["ids"].items());
    return true;
  });
  return tokens;
}

void carry_out(const SweepRun& run, DataLoader& loader) {
  const TrainConfig& config = run.plan.config;
  FolderLock lock(config.out_dir);
  lock.acquire();
  if (config.overwrite) RunFolder::clear(config.out_dir, true);
  Outcome earlier = Outcome::read(config.out_dir);
  if (earlier.status != Outcome::kDiverged && is_extended(run)) {
    earlier.status.clear();
    if (earlier.extended_from == 0)
      earlier.extended_from = saved_config(config.out_dir).max_iters.value_or(0);
    write_file(fs::path(config.out_dir) / "samples.txt", samples_of_steps(config.out_dir));
    earlier.write(config.out_dir);
  }
  if (earlier.status == Outcome::kFinished &&
      earlier.sampling_fingerprint != fingerprint_of(run.sampling)) {
    write_samples(run, earlier);
    earlier.write(config.out_dir);
  }
  if (earlier.status == Outcome::kFinished || earlier.status == Outcome::kDiverged)
    return note("skipped: it has ended before ({})", earlier.status);

  const ComputeScope compute(config.runtime);
  Device& device = compute.announced();
  const Plan plan = plan_run(settings_to_go_on(run, earlier), loader);
  Outcome outcome{.status = Outcome::kFinished, .device = device.info().model};
  try {
    check_memory(plan.config, plan.model.spec, device.info());
    check_disk(plan);
    const RunState state = run_training(plan, lock);
    const Stopwatch watch;
    lock.acquire();  // Here and below, the name may have passed to another folder.
    write_samples(run, outcome);
    outcome.seconds = state.seconds + watch.seconds();
    if (plan.prompts) outcome.drawn_tokens = tokens_in_rollouts(config.out_dir);
    const int64_t tokens =
        plan.prompts ? outcome.drawn_tokens : state.step * plan.tokens_per_update();
    outcome.tokens_per_s = static_cast<double>(tokens) / state.step_seconds;
  } catch (const Diverged& error) {
    outcome = {Outcome::kDiverged, error.what(), outcome.device};
  } catch (const OutOfMemory& error) {
    outcome = {Outcome::kOutOfMemory, error.what(), outcome.device};
  }
  if (!outcome.message.empty()) note("{}", outcome.message);
  outcome.data_fingerprint = plan.data.fingerprint();
  outcome.model_fingerprint = run.plan.model.fingerprint();
  outcome.extended_from = plan.resumed ? earlier.extended_from : 0;
  lock.acquire();
  outcome.write(config.out_dir);
  device.trim();
  stop_sweep_if_asked();
}

}  // namespace

SweepResults sweep(const fs::path& file, const Settings& overrides, const Control& control) {
  const ControlScope scope(control);
  DataLoader loader;
  const Sweep grid(expand_home(file.string()), overrides, loader);
  FolderLock lock(grid.out_dir);
  if (!lock.has_been_swept()) check_report(grid.out_dir);
  for (const SweepRun& run : grid.runs) check_earlier_run(run);
  lock.acquire();

  SweepResults summary{grid.out_dir, grid.axes};
  std::vector<RunResult> results;
  const bool with_bits = grid.mixes_tokenizers();
  std::map<std::pair<uint64_t, const Tokenizer*>, ScoredText> held_out;
  for (const SweepRun& run : grid.runs) {
    note("run {} of {}: {}", results.size() + 1, grid.runs.size(), run.name);
    lock.acquire();  // Its name may have passed to another folder.
    carry_out(run, loader);
    const TokenStream& split = run.plan.data.validation;
    const Tokenizer* tokenizer = run.plan.model.tokenizer.get();
    const auto ends = ScoredText::added_to(run.plan.data, run.plan.config.data_rules);
    const auto text =
        held_out.try_emplace({split.digest(), tokenizer}, split, tokenizer, ends).first;
    summary.rows.push_back(results.emplace_back(run, text->second).row(with_bits));
    write_file(grid.out_dir / "results.csv", to_csv(results_table(summary)));
  }
  report_on(grid, results).write(grid.out_dir);
  return summary;
}

}  // namespace backspool
