// The main thread is the engine's, as ranks need, and another holds the conversation.
#include <unistd.h>

#include <future>
#include <iostream>
#include <random>

#include "cli/commands.h"
#include "cli/console.h"
#include "framework/io/json_writer.h"
#include "runs/generating/chat_history.h"
#include "runs/generating/generation_queue.h"

namespace backspool::cli {
namespace {

std::atomic<bool> is_replying = false, was_interrupted = false;

void write_prompt(std::string_view text) {
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
}

/// Ctrl-C ends a reply. Between replies it drops what has been typed, unless no one is typing.
void on_ctrl_c(int signal) {
  if (is_replying.exchange(false)) return;
  was_interrupted = true;
  if (isatty(STDIN_FILENO) != 0) return write_prompt("\n(Ctrl-D ends the chat.)\n> ");
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

/// A line that ends with a backslash goes on in the next.
std::optional<std::string> read_message() {
  constexpr size_t kLongestTyped = 4095;  // A terminal drops the rest of a line.
  std::string message;
  for (std::string line;; message.back() = '\n') {
    if (isatty(STDIN_FILENO) != 0) write_prompt(message.empty() ? "> " : "  ");
    if (!std::getline(std::cin, line))
      return message.empty() ? std::nullopt : std::optional(message);
    if (was_interrupted.exchange(false)) message.clear();
    if (line.size() >= kLongestTyped && isatty(STDIN_FILENO) != 0) {
      note("the terminal cut that line at {} bytes, so it was not sent; split it with \\",
           kLongestTyped);
      return "";
    }
    if (line.ends_with('\r')) line.pop_back();
    message += line;
    if (!line.ends_with('\\')) return message;
  }
}

/// Prints the reply as it comes, and returns its text.
std::string print_reply(GenerationQueue& queue, GenerationRequest request, bool json) {
  struct Inbox {
    std::mutex lock;
    std::condition_variable has_updates;
    std::vector<TextUpdate> updates;
  };
  const auto inbox = std::make_shared<Inbox>();
  const int64_t prompt_tokens = std::ssize(request.prompt);
  is_replying = true;
  const int64_t job = queue.submit({std::move(request)}, [inbox](TextUpdate update) {
    const std::scoped_lock lock(inbox->lock);
    inbox->updates.push_back(std::move(update));
    inbox->has_updates.notify_one();
  });
  const std::shared_ptr<void> ending(nullptr, [&](void* /*none*/) { queue.cancel(job); });
  std::string text;
  std::vector<int32_t> ids;
  int64_t cached_tokens = 0;
  SampleUpdate last;
  while (last.finish == Finish::not_yet && is_replying) {
    std::unique_lock lock(inbox->lock);
    if (inbox->updates.empty()) inbox->has_updates.wait_for(lock, std::chrono::milliseconds(50));
    const std::vector<TextUpdate> updates = std::exchange(inbox->updates, {});
    lock.unlock();
    for (const TextUpdate& update : updates) {
      if (!json) print_result(update.text);
      text += update.text;
      for (const ScoredToken& token : update.tokens) ids.push_back(token.id);
      cached_tokens = std::max(cached_tokens, update.cached_tokens);
      last = update;
    }
  }
  is_replying = false;
  const char* reason = finish_reason(last);
  print_result(json ? json_line({{"text", text},
                                 {"ids", ids},
                                 {"finish_reason", reason},
                                 {"prompt_tokens", prompt_tokens},
                                 {"cached_tokens", cached_tokens}})
                    : "\n");
  return text;
}

void converse(GenerationQueue& queue, ChatHistory& history, bool json) {
  Console console;
  const ControlScope scope({&console});
  const std::shared_ptr<void> ending(nullptr, [&](void* /*none*/) { queue.close(); });
  if (isatty(STDIN_FILENO) != 0)
    note("Ctrl-C ends a reply, /clear forgets the chat, and Ctrl-D ends it.");
  while (const std::optional<std::string> message = read_message()) {
    if (*message == "/clear") history.clear();
    if (*message == "/clear" || trimmed(*message).empty()) continue;
    try {
      history.record_reply(print_reply(queue, history.ask(*message), json));
    } catch (const InputError& error) {
      if (isatty(STDIN_FILENO) == 0) throw;
      note("{}", error.what());
    }
  }
  if (isatty(STDIN_FILENO) != 0) write_prompt("\n");
}

}  // namespace

void chat_command(const Invocation& invocation) {
  std::string name;
  SampleOptions wanted;
  wanted.defaults.max_new_tokens = 8192;
  SchedulerLimits limits{.sequences = 1};
  Runtime runtime;
  bool json = false;
  Options options;
  options.add("model", &name, "a model folder, a run's out_dir or a hub name").alias("m");
  options.add("context", &limits.context, "the tokens that the chat may fill; 0 is the model's")
      .between(0, INT32_MAX);
  wanted.add_sampling_options(options);
  runtime.add_options(options);
  options.add("json", &json, "print a JSON object for each reply");
  invocation.parse(options);
  if (name.empty()) refuse("name a model with -m");

  const ModelSource source(name, runtime.base_model);
  RequestMaker(source, wanted.chat_template).chat_template();  // Refused before a long load.
  const LoadedModel model(source, runtime);
  GenerationQueue queue(model, limits);
  if (!Group::world().is_first()) return queue.run();
  if (!wanted.seed) note("seed: {}", wanted.seed.emplace(std::random_device()()));
  ChatHistory history(model.source, wanted, queue.context());
  std::signal(SIGINT, on_ctrl_c);
  std::future<void> conversation =
      std::async(std::launch::async, [&] { converse(queue, history, json); });
  queue.run();
  conversation.get();
}

}  // namespace backspool::cli
