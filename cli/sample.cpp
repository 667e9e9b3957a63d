#include <sys/resource.h>

#include <random>

#include "cli/commands.h"
#include "cli/common/runtime.h"
#include "cli/common/sampling.h"
#include "framework/core/console.h"
#include "framework/core/interrupt.h"

namespace backspool::cli {
namespace {

void print_metrics(int64_t prompt_tokens, const Generation& generation) {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  note("Max memory used (RSS): {:.2f} GB", static_cast<double>(usage.ru_maxrss) * 1024 / 1e9);
  const auto print_rate = [](std::string_view label, int64_t tokens, double seconds) {
    note("{} {:4} tokens in {:7.3f} s ({:f} token/s)", label, tokens, seconds,
         seconds > 0 ? static_cast<double>(tokens) / seconds : 0);
  };
  print_rate("Prompt processing (prefill):", prompt_tokens, generation.prefill_seconds);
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
  if (!wanted.seed) wanted.seed = Group::world().from_first(std::random_device()());

  const ModelSource source(name);
  const GenerationRequest request = wanted.request_for(source);
  Device& device = runtime.open();
  const auto model = source.load(device, runtime.arithmetic(device.info(), true),
                                 runtime.inference_mesh(source.spec));
  if (!options.is_given("seed")) note("seed: {}", *wanted.seed);

  // The first sample streams, and the others follow.
  SampleText text(source.tokenizer.get(), request);
  const std::string shown_prompt = wanted.instruct ? "" : text.prompt();
  if (!json) print_result(shown_prompt);
  std::optional<DeferredSignals> signals;  // Ranks would not all stop at the same token.
  if (Group::world().size() == 1) signals.emplace();
  std::signal(SIGPIPE, SIG_DFL);  // With no reader, there is nothing to finish.
  const Generation generation = Generator(*model, request).run([&](int64_t sample, int32_t token) {
    if (sample == 0 && !json) print_result(text.add(token));
    return DeferredSignals::received() == 0;
  });
  for (const Continuation& sample : generation.samples) {
    if (json) {
      print_result(JsonObject()
                       .add("prompt_ids", request.prompt)
                       .add("ids", sample.ids)
                       .add("text", text.whole(sample.ids))
                       .add("logprobs", sample.logprobs)
                       .line());
    } else if (&sample == generation.samples.data()) {
      print_result(text.finish());
    } else {
      print_result(std::string(kSampleSeparator) + shown_prompt + text.whole(sample.ids));
    }
  }
  if (!json) print_result("\n");
  print_metrics(std::ssize(request.prompt), generation);
  if (const int signal = DeferredSignals::received()) throw Interrupted("interrupted", signal);
}

}  // namespace backspool::cli
