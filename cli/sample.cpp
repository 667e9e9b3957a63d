#include <sys/resource.h>

#include "cli/commands.h"
#include "cli/console.h"
#include "framework/data/json_writer.h"
#include "runs/inference/sampling.h"

namespace backspool::cli {
namespace {

/// The first sample streams, and the others follow when all are done.
class FirstSample final : public Console {
  void on_text(int64_t sample, std::string_view text) override {
    if (sample == 0) print_result(text);
  }
};

void print_metrics(const Completions& generation) {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  note("Max memory used (RSS): {:.2f} GB", static_cast<double>(usage.ru_maxrss) * 1024 / 1e9);
  const auto print_rate = [](std::string_view label, int64_t tokens, double seconds) {
    note("{} {:4} tokens in {:7.3f} s ({:f} token/s)", label, tokens, seconds,
         seconds > 0 ? static_cast<double>(tokens) / seconds : 0);
  };
  print_rate("Prompt processing (prefill):", std::ssize(generation.prompt_ids),
             generation.prefill_seconds);
  print_rate("Token generation  (decode): ", generation.decoded_tokens, generation.decode_seconds);
}

}  // namespace

void sample_command(const Invocation& invocation) {
  std::string name;
  SampleOptions wanted;
  Runtime runtime;
  bool json = false;
  Options options;
  options.add("model", &name, "a model folder, a run's out_dir or a hub name")
      .alias("m")
      .alias("out_dir");
  wanted.add_options(options);
  runtime.add_options(options);
  options.add("json", &json, "print a JSON object for each sample");
  invocation.parse(options);
  if (name.empty()) refuse("name a model with -m");

  const ModelSource source(name, runtime.base_model);
  const GenerationRequest request = wanted.request_for(source);
  const LoadedModel model(source, runtime);
  if (!options.is_given("seed")) note("seed: {}", request.sampling.seed);

  const std::string prompt =
      wanted.is_chat() ? "" : prompt_text(source.tokenizer.get(), request.prompt);
  if (!json) print_result(prompt);
  std::optional<DeferredSignals> signals;  // Ranks cannot stop early.
  if (Group::world().size() == 1) signals.emplace();
  std::signal(SIGPIPE, SIG_DFL);  // With no reader, there is nothing to finish.
  FirstSample streamer;
  const ControlScope scope({json ? nullptr : &streamer});
  const Completions result = generate(model, request);
  for (const Completion& sample : result.samples) {
    if (json) {
      print_result(json_line({{"prompt_ids", request.prompt},
                              {"ids", sample.ids},
                              {"text", sample.text},
                              {"logprobs", decimals(sample.logprobs)}}));
    } else if (&sample != result.samples.data()) {
      print_result(std::string(kSampleSeparator) + prompt + sample.text);
    }
  }
  if (!json) print_result("\n");
  print_metrics(result);
  check_stop();
}

}  // namespace backspool::cli
