// A conversation that goes on for longer than the context.
#pragma once

#include "runs/generating/sampling.h"

namespace backspool {

/// It keeps no cache: the scheduler finds the earlier turns' pages by their tokens.
class ChatHistory {
 public:
  /// `options` has a seed. Refuses a model that has no chat template.
  ChatHistory(const ModelSource& source, SampleOptions options, int64_t context);

  /// The request for a reply to `message`, which ends at the context's end if not before. If the
  /// history leaves too little room, its oldest turns are dropped, with a note. A message that is
  /// refused changes nothing.
  GenerationRequest ask(std::string message);
  /// For the latest message.
  void record_reply(std::string reply) { turns_.back().reply = std::move(reply); }
  void clear() { turns_.clear(); }

 private:
  struct Turn {
    std::string message, reply;
  };

  /// The turns from `first` on, and then `message`.
  Chat chat_from(size_t first, const std::string& message) const;

  RequestMaker maker_;
  SampleOptions options_;
  int64_t context_;
  std::vector<Turn> turns_;
};

}  // namespace backspool
