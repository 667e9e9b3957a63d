#include "runs/generating/chat_history.h"

#include "framework/core/reporting.h"

namespace backspool {

ChatHistory::ChatHistory(const ModelSource& source, SampleOptions options, int64_t context)
    : maker_(source, options.chat_template), options_(std::move(options)), context_(context) {
  maker_.chat_template();
}

Chat ChatHistory::chat_from(size_t first, const std::string& message) const {
  Chat chat;
  if (!options_.system.empty()) chat.add("system", options_.system);
  for (const Turn& turn : std::span(turns_).subspan(first)) {
    chat.add("user", turn.message);
    chat.add("assistant", turn.reply);
  }
  chat.add("user", message);
  return chat;
}

GenerationRequest ChatHistory::ask(std::string message) {
  if (valid_length(message) < message.size())
    refuse("the message is not UTF-8 at byte {}", valid_length(message) + 1);
  const auto length_from = [&](size_t first) {
    const ChatTemplate& format = maker_.chat_template();
    return std::ssize(format.encode(
        format.normalized(chat_from(first, message), options_.trusts_special_tokens)));
  };
  if (const int64_t alone = length_from(turns_.size()); alone >= context_)
    refuse("the message takes {} tokens, and the context has {}; shorten it", alone, context_);
  size_t dropped = 0;
  if (length_from(0) + std::min(options_.max_new_tokens.value_or(context_), context_ / 4) >
      context_) {
    // All that is left must be computed again, so this makes room for more than one turn.
    while (dropped < turns_.size() && length_from(dropped) > context_ / 2) ++dropped;
  }
  GenerationRequest request = maker_.from_chat(options_, chat_from(dropped, message));
  request.max_new_tokens = std::min(request.max_new_tokens, context_ - std::ssize(request.prompt));
  if (dropped > 0) {
    note("note: the chat has outgrown the context of {} tokens, so its oldest {} dropped", context_,
         dropped == 1 ? "turn is" : fmt::format("{} turns are", dropped));
  }
  turns_.erase(turns_.begin(), turns_.begin() + static_cast<int64_t>(dropped));
  turns_.push_back({std::move(message)});
  options_.seed = static_cast<int64_t>(request.sampling.seed + 1);  // Each reply has its own draws.
  return request;
}

}  // namespace backspool
