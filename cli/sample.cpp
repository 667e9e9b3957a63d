#include <sys/resource.h>

#include "cli/commands.h"
#include "cli/console.h"
#include "framework/io/json_writer.h"
#include "runs/generating/prompt_file.h"
#include "runs/generating/text_generator.h"

namespace backspool::cli {
namespace {

/// The first sample streams, and the others follow when all are done.
class FirstSample final : public Console {
  void on_text(int64_t sample, std::string_view text) override {
    if (sample == 0) print_result(text);
  }
};

void print_memory() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  note("Max memory used (RSS): {:.2f} GB", static_cast<double>(usage.ru_maxrss) * 1024 / 1e9);
}

void print_rate(std::string_view label, int64_t tokens, double seconds) {
  note("{} {:4} tokens in {:7.3f} s ({:f} token/s)", label, tokens, seconds,
       seconds > 0 ? static_cast<double>(tokens) / seconds : 0);
}

JsonValue as_json(const Completions& result, const Completion& sample) {
  JsonValue object = {{"prompt_ids", result.prompt_ids},
                      {"ids", sample.ids},
                      {"text", sample.text},
                      {"logprobs", decimals(sample.logprobs)},
                      {"finish_reason", sample.finish_reason}};
  add_reply_parts(object, sample);
  return object;
}

/// Its text, and a line for each call.
std::string as_text(const Completion& sample) {
  std::string text = sample.text;
  for (const ToolCall& call : sample.tool_calls)
    text += fmt::format("{}{} {}", text.empty() ? "" : "\n", call.name, call.arguments);
  return text;
}

void sample_one(const LoadedModel& model, const GenerationRequest& request, bool is_chat,
                bool json) {
  const std::string prompt =
      is_chat ? "" : prompt_text(model.source.tokenizer.get(), request.prompt);
  if (!json) print_result(prompt);
  FirstSample streamer;
  const ControlScope scope({json ? nullptr : &streamer});
  const Completions generation = generate(model, request);
  for (const Completion& sample : generation.samples) {
    if (json) {
      print_result(json_line(as_json(generation, sample)));
    } else if (&sample != generation.samples.data()) {
      print_result(std::string(kSampleSeparator) + prompt + as_text(sample));
    }
  }
  if (!json) print_result("\n");
  const Tokenizer* tokenizer = model.source.tokenizer.get();
  const auto is_empty = [](const Completion& sample) {
    return sample.finish_reason == "stop" && trimmed(sample.text).empty();
  };
  if (!is_chat && tokenizer != nullptr && !tokenizer->chat_settings().templates.empty() &&
      std::ranges::all_of(generation.samples, is_empty))
    note("note: this chat model stopped at once; to send the prompt as a message, add --instruct");
  print_memory();
  print_rate("Prompt processing (prefill):", std::ssize(generation.prompt_ids),
             generation.prefill_seconds);
  print_rate("Token generation  (decode): ", generation.decoded_tokens, generation.decode_seconds);
}

/// Each result is printed as soon as those before it have been.
void sample_many(const LoadedModel& model, std::span<const GenerationRequest> requests, bool json) {
  const ComputeScope compute(model.runtime);
  const Stopwatch watch;
  int64_t done = 0, samples = 0, tokens = 0;
  {
    Progress progress("sampling", "prompts", std::ssize(requests));
    generate_all(*model.network, model.source.tokenizer.get(), requests,
                 [&](const Completions& result) {
                   for (const Completion& sample : result.samples) {
                     JsonValue row = as_json(result, sample);
                     row["index"] = done;
                     row["seed"] = static_cast<int64_t>(result.seed);
                     print_result(json ? json_line(row)
                                       : std::string(samples++ > 0 ? kSampleSeparator : "") +
                                             as_text(sample));
                     tokens += std::ssize(sample.ids);
                   }
                   progress.update(++done);
                 });
  }
  if (!json) print_result("\n");
  print_memory();
  print_rate("Generated:", tokens, watch.seconds());
}

}  // namespace

void sample_command(const Invocation& invocation) {
  std::string name, prompts;
  SampleOptions wanted;
  Runtime runtime;
  bool json = false;
  Options options;
  options.add("model", &name, "a model folder, a run's out_dir or a hub name")
      .alias("m")
      .alias("out_dir");
  wanted.add_options(options);
  options.add("prompts", &prompts, "JSON Lines, each with a prompt or messages; all run together")
      .not_empty();
  runtime.add_options(options);
  options.add("json", &json, "print a JSON object for each sample");
  invocation.parse(options);
  if (name.empty()) refuse("name a model with -m");

  for (const std::string& stop : wanted.stop) {
    if (stop.find("\\n") != std::string::npos)
      note_once(R"(note: --stop has a backslash and an n; in bash, a line end is $'\n')");
  }

  const ModelSource source(name, runtime.base_model);
  if (!wanted.seed) wanted.seed = random_seed();
  const std::vector<GenerationRequest> requests = prompts.empty()
                                                      ? std::vector{wanted.request_for(source)}
                                                      : read_requests(prompts, wanted, source);
  const LoadedModel model(source, runtime);
  if (!options.is_given("seed")) note("seed: {}", *wanted.seed);

  std::optional<DeferredSignals> signals;  // Ranks cannot stop early.
  if (Group::world().size() == 1) signals.emplace();
  std::signal(SIGPIPE, SIG_DFL);  // With no reader, there is nothing to finish.
  if (prompts.empty()) {
    sample_one(model, requests[0], wanted.is_chat(), json);
  } else {
    sample_many(model, requests, json);
  }
  check_stop();
}

}  // namespace backspool::cli
