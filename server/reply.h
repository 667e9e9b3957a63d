// The engine's updates, as OpenAI's responses.
#pragma once

#include <utility>

#include "framework/io/json_writer.h"
#include "runs/generating/text_generator.h"
#include "server/api_request.h"

namespace backspool::server {

class Reply {
 public:
  /// `tokenizer` may be null.
  Reply(const ApiRequest& request, const Tokenizer* tokenizer, const std::string& model_name);

  /// An update's `request` is the place of its prompt. Throws for a sample that failed.
  void add(TextUpdate update);
  bool is_finished() const { return unfinished_ == 0; }

  /// Of a stream: the server-sent events since the last call.
  std::string take_events() { return std::exchange(events_, {}); }
  /// Otherwise: the body, once it has finished.
  std::string whole();

 private:
  struct Prompt {
    std::vector<int32_t> ids;
    std::string bytes;
    int64_t characters = 0, cached_tokens = 0;
  };
  struct Choice {
    TextUpdate unsent;
    bool has_begun = false;                       ///< Then any echo has been sent.
    int64_t sent_bytes = 0, sent_characters = 0;  ///< Of the sample's own text.
  };
  /// A token, and the character at which it begins. The prompt's first has no score.
  struct Placed {
    const ScoredToken* token;
    int64_t offset;
    bool is_scored = true;
  };

  void add_event(const JsonValue& choice);
  /// Takes what the choice has not yet sent.
  JsonValue take_choice(int64_t index);
  JsonValue completion_logprobs(const std::vector<Placed>& tokens) const;
  JsonValue chat_logprobs(const std::vector<Placed>& tokens) const;
  std::string bytes_of(int32_t id) const;
  std::string usage() const;

  const Tokenizer* tokenizer_;
  bool is_chat_, streams_, includes_usage_, echoes_, has_logprobs_;
  int64_t samples_, unfinished_, drawn_tokens_ = 0;
  std::vector<int32_t> stop_tokens_;
  std::vector<Prompt> prompts_;
  std::vector<Choice> choices_;
  std::string opening_;  ///< What each response object begins with, up to its first choice.
  std::string events_;
};

}  // namespace backspool::server
