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
std::optional<std::string> read_message(const std::string& prompt) {
  constexpr size_t kLongestTyped = 4095;  // A terminal drops the rest of a line.
  std::string message;
  for (std::string line;; message.back() = '\n') {
    if (isatty(STDIN_FILENO) != 0) write_prompt(message.empty() ? prompt : "  ");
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

/// Prints the reply as it comes. Reasoning goes to standard error, and each call has a line.
Completion print_reply(GenerationQueue& queue, GenerationRequest request, bool json) {
  struct Inbox {
    std::mutex lock;
    std::condition_variable has_updates;
    std::vector<TextUpdate> updates;
  };
  const auto inbox = std::make_shared<Inbox>();
  const int64_t prompt_tokens = std::ssize(request.prompt);
  GrowingResult growing(request);
  const Completion& reply = growing.result.samples[0];
  is_replying = true;
  const int64_t job = queue.submit({std::move(request)}, [inbox](TextUpdate update) {
    const std::scoped_lock lock(inbox->lock);
    inbox->updates.push_back(std::move(update));
    inbox->has_updates.notify_one();
  });
  const std::shared_ptr<void> ending(nullptr, [&](void* /*none*/) { queue.cancel(job); });
  int64_t cached_tokens = 0;
  bool is_reasoning = false;
  TextUpdate last;
  const auto add = [&](const TextUpdate& update) {
    const ReplyParts parts = growing.add(update);
    if (json) return;
    write_prompt(parts.reasoning);
    is_reasoning = is_reasoning || !parts.reasoning.empty();
    if (parts.text.empty() && parts.calls.empty()) return;
    if (std::exchange(is_reasoning, false)) write_prompt("\n\n");
    print_result(parts.text);
    for (const ParsedCall& call : parts.calls) {
      print_result(fmt::format("{}{} {}", call.index > 0 || !reply.text.empty() ? "\n" : "",
                               call.name, call.arguments));
    }
  };
  while (last.finish == Finish::not_yet && is_replying) {
    std::unique_lock lock(inbox->lock);
    if (inbox->updates.empty()) inbox->has_updates.wait_for(lock, std::chrono::milliseconds(50));
    const std::vector<TextUpdate> updates = std::exchange(inbox->updates, {});
    lock.unlock();
    for (const TextUpdate& update : updates) {
      add(update);
      cached_tokens = std::max(cached_tokens, update.cached_tokens);
      last = update;
    }
  }
  is_replying = false;
  if (last.finish == Finish::not_yet) {  // It was interrupted.
    TextUpdate end;
    end.finish = Finish::length;
    add(end);
  }
  JsonValue object = {{"text", reply.text},
                      {"ids", reply.ids},
                      {"finish_reason", reply.finish_reason},
                      {"prompt_tokens", prompt_tokens},
                      {"cached_tokens", cached_tokens}};
  add_reply_parts(object, reply);
  print_result(json ? json_line(object) : "\n");
  return reply;
}

void converse(GenerationQueue& queue, ChatHistory& history, bool json) {
  Console console;
  const ControlScope scope({&console});
  const std::shared_ptr<void> ending(nullptr, [&](void* /*none*/) { queue.close(); });
  if (isatty(STDIN_FILENO) != 0)
    note("Ctrl-C ends a reply, /clear forgets the chat, and Ctrl-D ends it.");
  while (const std::optional<std::string> message = read_message(history.awaited_tool() + "> ")) {
    if (*message == "/clear") history.clear();
    if (*message == "/clear" || trimmed(*message).empty()) continue;
    try {
      if (std::optional<GenerationRequest> request = history.ask(*message))
        history.record_reply(print_reply(queue, std::move(*request), json));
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
