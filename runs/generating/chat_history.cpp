#include "runs/generating/chat_history.h"

#include "framework/core/reporting.h"
#include "runs/generating/text_generator.h"

namespace backspool {

ChatHistory::ChatHistory(const ModelSource& source, SampleOptions options, int64_t context)
    : maker_(source, options.chat_template), options_(std::move(options)), context_(context) {
  maker_.chat_template();
}

Chat ChatHistory::chat_of(std::span<const Turn> turns) const {
  Chat chat;
  if (!options_.system.empty()) chat.add("system", options_.system);
  for (const Turn& turn : turns)
    chat.messages.insert(chat.messages.end(), turn.begin(), turn.end());
  options_.reply.add_variables(chat);
  return chat;
}

void ChatHistory::record_reply(const Completion& reply) {
  jinja::Entries message = {{"role", "assistant"}, {"content", reply.text}};
  if (!reply.reasoning.empty()) message.emplace_back("reasoning_content", reply.reasoning);
  jinja::List calls;
  for (const ToolCall& call : reply.tool_calls)
    calls.push_back(jinja::Value::from_json(json_text(call_as_json(call))));
  if (!calls.empty()) message.emplace_back("tool_calls", calls);
  turns_.back().emplace_back(std::move(message));
  awaited_ = reply.tool_calls;
}

std::optional<GenerationRequest> ChatHistory::ask(const std::string& message) {
  if (valid_length(message) < message.size())
    refuse("the message is not UTF-8 at byte {}", valid_length(message) + 1);
  std::vector<Turn> turns = turns_;
  if (awaited_.empty()) {
    turns.emplace_back().emplace_back(jinja::Entries{{"role", "user"}, {"content", message}});
  } else {
    turns.back().emplace_back(jinja::Entries{{"role", "tool"},
                                             {"tool_call_id", awaited_[0].id},
                                             {"name", awaited_[0].name},
                                             {"content", message}});
  }
  if (awaited_.size() > 1) {
    awaited_.erase(awaited_.begin());
    turns_ = std::move(turns);
    return std::nullopt;
  }
  const auto chat_from = [&](size_t first) { return chat_of(std::span(turns).subspan(first)); };
  const auto length_from = [&](size_t first) {
    const ChatTemplate& format = maker_.chat_template();
    return std::ssize(
        format.encode(format.as_prompt(chat_from(first), options_.trusts_special_tokens)));
  };
  if (const int64_t alone = length_from(turns.size() - 1); alone >= context_)
    refuse("the message takes {} tokens, and the context has {}; shorten it", alone, context_);
  size_t dropped = 0;
  if (length_from(0) + std::min(options_.max_new_tokens.value_or(context_), context_ / 4) >
      context_) {
    // All that is left must be computed again, so this makes room for more than one turn.
    while (dropped + 1 < turns.size() && length_from(dropped) > context_ / 2) ++dropped;
  }
  GenerationRequest request = maker_.from_chat(options_, chat_from(dropped));
  request.max_new_tokens = std::min(request.max_new_tokens, context_ - std::ssize(request.prompt));
  if (dropped > 0) {
    note("note: the chat has outgrown the context of {} tokens, so its oldest {} dropped", context_,
         dropped == 1 ? "turn is" : fmt::format("{} turns are", dropped));
  }
  turns_.assign(turns.begin() + static_cast<int64_t>(dropped), turns.end());
  awaited_.clear();
  options_.seed = static_cast<int64_t>(request.sampling.seed + 1);  // Each reply has its own draws.
  return request;
}

}  // namespace backspool
