// The engine's updates, as OpenAI's completions and chat completions.
#pragma once

#include "server/api_request.h"
#include "server/reply_writer.h"

namespace backspool::server {

class Reply final : public ReplyWriter {
 public:
  /// `tokenizer` may be null.
  Reply(const ApiRequest& request, const Tokenizer* tokenizer, const std::string& model_name);

  void add(TextUpdate update) override;
  bool is_finished() const override { return unfinished_ == 0; }
  std::string whole() override;

 private:
  struct Prompt {
    std::vector<int32_t> ids;
    std::string bytes;
    int64_t characters = 0, cached_tokens = 0;
  };
  struct Choice {
    ReplyParser parser;
    TextUpdate unsent;
    ReplyParts parts;                             ///< Of what is unsent.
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
  JsonValue message_of(const ReplyParts& parts) const;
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
};

}  // namespace backspool::server
