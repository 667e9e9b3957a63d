// A conversation that goes on for longer than the context.
#pragma once

#include "runs/generating/sampling.h"
#include "runs/model.h"

namespace backspool {

/// It keeps no cache: the scheduler finds the earlier turns' pages by their tokens.
class ChatHistory {
 public:
  /// `options` has a seed. Refuses a model that has no chat template.
  ChatHistory(const ModelSource& source, SampleOptions options, int64_t context);

  /// The request for a reply to `message`, which ends at the context's end if not before. If the
  /// history leaves too little room, its oldest turns are dropped, with a note. A message that is
  /// refused changes nothing. After a reply with calls, each message is the result of the next
  /// call, and only the last gives a request.
  std::optional<GenerationRequest> ask(const std::string& message);
  /// The name of the tool whose result comes next; empty if none does.
  std::string awaited_tool() const { return awaited_.empty() ? "" : awaited_[0].name; }
  /// For the latest message.
  void record_reply(const Completion& reply);
  void clear() {
    turns_.clear();
    awaited_.clear();
  }

 private:
  /// A user's message, and all the replies and results that follow it.
  using Turn = jinja::List;

  Chat chat_of(std::span<const Turn> turns) const;

  RequestMaker maker_;
  SampleOptions options_;
  int64_t context_;
  std::vector<Turn> turns_;
  std::vector<ToolCall> awaited_;
};

}  // namespace backspool
