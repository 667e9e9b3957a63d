#include "runs/measuring/bench.h"

#include <algorithm>

#include "cli/commands.h"
#include "cli/console.h"
#include "framework/io/json_writer.h"

namespace backspool::cli {
namespace {

/// For the job that the arguments name, or for all three.
std::set<std::string> unused_headings(const std::vector<std::string>& arguments) {
  const auto names = [&](const char* job) { return std::ranges::count(arguments, job) > 0; };
  std::set<std::string> unused = {"Validation", "Learning rate", "Length", "Logs and checkpoints",
                                  "Rewards"};
  if (names("train") || names("infer")) unused.insert("Serving");
  if (names("train") || names("serve")) unused.insert("Inference");
  if (names("train")) unused.insert("Generating");
  if (names("infer") || names("serve"))
    unused.insert({"Data", "Conversations", "Batches", "Optimizer", "Memory", "Objective"});
  return unused;
}

}  // namespace

void bench_command(const Invocation& given) {
  Invocation invocation = given;
  invocation.unused = unused_headings(given.arguments);
  BenchOptions wanted;
  Options options;
  wanted.add_options(options);
  const TrainArguments arguments = invocation.read_train_keys(2, 2, options);
  const std::string &job = arguments.operands[0], &workload = arguments.operands[1];
  const BenchResults results = bench(job, workload, arguments.overrides, wanted);

  JsonValue object = {{"job", job}, {"workload", workload}, {"device", results.device}};
  std::string text;
  for (const auto& [name, value] : results.figures) {
    object[name] = decimal(static_cast<float>(value));
    text += fmt::format("{:<21} {:.3f}\n", name, value);
  }
  if (!results.profile.empty())
    text += fmt::format("\n{:<38} {:>6} {:>9}  achieved\n", "kernel", "calls", "ms");
  for (const auto& [kernel, calls, seconds, flops, bytes] : results.profile) {
    const double rate = (flops + bytes) / seconds;
    object["profile"].push_back({{"kernel", kernel},
                                 {"calls", calls},
                                 {"ms", seconds * 1e3},
                                 {flops > 0 ? "flops_per_s" : "bytes_per_s", rate}});
    text += fmt::format("{:<38} {:>6} {:>9.3f} {:>9.1f} {}\n", kernel, calls, seconds * 1e3,
                        rate / 1e9, flops > 0 ? "GFLOP/s" : "GB/s");
  }
  print_result(arguments.json ? json_line(object) : text);
}

}  // namespace backspool::cli
