#include "runs/measuring/constrained_decoding.h"

#include <algorithm>
#include <future>

#include "framework/core/reporting.h"
#include "framework/grammar/compiler.h"
#include "framework/io/json_writer.h"
#include "framework/io/text.h"
#include "runs/measuring/timing.h"

namespace backspool {
namespace {

/// Each is of one value after another, so that no sample ends early.
std::vector<std::string> endless_grammars(const fs::path& file, size_t most) {
  std::vector<std::string> grammars;
  TextReader lines(file);
  for (std::optional<std::string> line; grammars.size() < most && (line = lines.next_line());) {
    if (trimmed(*line).empty()) continue;
    Json::parse(*line, lines.place());
    const JsonValue record = JsonValue::parse(*line);
    try {
      Ebnf grammar;
      const std::string value = schema_expression(
          grammar, (record.contains("schema") ? record["schema"] : record).dump());
      grammars.push_back(grammar.finish(fmt::format(R"(({} "\n")*)", value)));
    } catch (const InputError& error) {
      note("{}: left out: {}", lines.place(), error.what());
    }
  }
  if (grammars.empty()) refuse("{} has no schema that can be enforced", file.string());
  return grammars;
}

/// The longest step, in seconds, of running the requests until `goes_on` is false.
double longest_step(Scheduler& scheduler, std::span<const GenerationRequest> requests,
                    const std::function<bool()>& goes_on) {
  double longest = 0;
  do {
    for (const GenerationRequest& request : requests) scheduler.submit(request);
    while (!scheduler.is_idle()) {
      const SparedCores spared;  // As in the server.
      const Stopwatch watch;
      scheduler.step();
      longest = std::max(longest, watch.seconds());
    }
  } while (goes_on());
  return longest;
}

}  // namespace

std::vector<std::pair<std::string, double>> time_constrained_decoding(
    Scheduler& scheduler, std::vector<GenerationRequest> requests, const fs::path& schemas,
    const std::shared_ptr<const Tokenizer>& tokenizer, int64_t vocab_size, int64_t rounds) {
  const std::vector<std::string> grammars = endless_grammars(schemas, requests.size());
  // Random weights would never leave the first string. With this, one lasts about eight tokens.
  constexpr float kCloserBias = 5.5;
  for (GenerationRequest& request : requests) {
    for (const char* closer : {"\"", ",", "}", "]"})
      request.logit_bias[tokenizer->encode(closer).back()] = kCloserBias;
  }
  const auto rate = [&] {
    std::vector<double> rates;
    time_generation(scheduler, requests);  // It fills the cache, and captures the graphs.
    for (int64_t round = 0; round < rounds; ++round) {
      for (GenerationRequest& request : requests) request.sampling.seed += requests.size();
      rates.push_back(time_generation(scheduler, requests).decode_tokens_per_s);
    }
    std::ranges::sort(rates);
    return rates[rounds / 2];
  };
  const double free_rate = rate();
  const double usual_step = longest_step(scheduler, requests, [] { return false; });

  std::vector<std::shared_ptr<const Constraint>> constraints;
  std::vector<double> seconds;
  std::future<void> compiling = std::async(std::launch::async, [&] {
    for (const std::string& grammar : grammars) {
      const Stopwatch watch;
      constraints.push_back(compile_grammar(tokenizer, vocab_size, grammar));
      seconds.push_back(watch.seconds());
    }
  });
  const double pause = longest_step(scheduler, requests, [&] {
    return compiling.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  });
  compiling.get();
  std::ranges::sort(seconds);

  for (size_t i = 0; i < requests.size(); ++i)
    requests[i].constraint = constraints[i % constraints.size()];
  const double constrained_rate = rate();
  return {{"decode_tokens_per_s", free_rate},
          {"schema_tokens_per_s", constrained_rate},
          {"schema_over_free", constrained_rate / free_rate},
          {"longest_step_ms", usual_step * 1e3},
          {"compiling_step_ms", pause * 1e3},
          {"median_compile_s", seconds[seconds.size() / 2]},
          {"longest_compile_s", seconds.back()}};
}

}  // namespace backspool
