// From messages to the text and the tokens that a model was taught to expect, as transformers'
// apply_chat_template does it.
#pragma once

#include <ctime>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "framework/chat/habits.h"
#include "framework/chat/jinja/template.h"
#include "framework/chat/messages.h"
#include "framework/chat/typed_tokens.h"
#include "framework/tokenizer/tokenizer.h"

namespace backspool {

/// What a template is given.
struct Chat {
  /// A JSON list of messages, or an object with `messages` and other variables. `place` is what a
  /// refusal calls the text.
  static Chat from_json(std::string_view text, const std::string& place);
  /// With no messages yet. The variables are an object's keys, and its `chat_template_kwargs`.
  static Chat with_variables_of(std::string_view object, const std::string& place);
  /// Sets the two flags for the text's end from an object, or else its `chat_template_kwargs`.
  void read_ending(const Json& object);
  void add(std::string_view role, std::string_view content);

  jinja::List messages;
  /// Such as `tools` and `enable_thinking`. They replace the tokenizer's, such as `bos_token`.
  jinja::Entries variables;
  /// Whether the text goes on to where a reply would begin.
  bool add_generation_prompt = true;
  std::optional<std::tm> time;  ///< For `strftime_now`; by default, the local time.
  /// Whether the text ends within the last message, for the model to go on from there.
  bool continue_final_message = false;
};

/// Hides the text around it from a template's searches. `render` removes it.
constexpr std::string_view kVeil = "\uFDD1\uFDEF";

/// Any number of threads may use one. Every failure is an InputError.
class ChatTemplate {
 public:
  /// Refuses a tokenizer that has no template.
  explicit ChatTemplate(std::shared_ptr<const Tokenizer> tokenizer);

  /// What training, `sample`, the server and Python do to a chat before it is rendered. Its
  /// messages become `plain_messages`, in the form that the template reads. A role or a bare call
  /// that the template does not know is refused, since most would drop it without a word. A typed
  /// special token stays text unless it is trusted, and `typed` gains it.
  Chat normalized(Chat chat, bool trusts_special_tokens,
                  std::set<std::string>* typed = nullptr) const;
  /// The same for a chat that a model is to answer, which is also arranged as the template needs.
  Chat as_prompt(Chat chat, bool trusts_special_tokens) const;

  /// That of a `normalized` chat may have seams, which only `encode` removes.
  jinja::Rendering render(const Chat& chat) const;
  /// The template writes any BOS, so none is added.
  std::vector<int32_t> encode(const Chat& chat) const;

  /// The added token with which the template ends a reply; -1 if it has none.
  int32_t end_of_turn() const { return habits_.end_of_turn; }
  const TemplateHabits& habits() const { return habits_; }
  const TypedTokens& typed_tokens() const { return typed_tokens_; }
  /// Whether {% generation %} tags say which text of this chat is the model's.
  bool marks_replies(const Chat& chat) const { return template_for(chat).marks_generation(); }
  bool reads_clock() const { return mentions("strftime_now"); }
  /// Whether a template's source has this text.
  bool mentions(std::string_view text) const;

 private:
  jinja::Rendering render_whole(const Chat& chat) const;
  const jinja::Template& template_for(const Chat& chat) const;
  jinja::Value with_known_role(const jinja::Value& message) const;

  std::shared_ptr<const Tokenizer> tokenizer_;
  std::optional<jinja::Template> usual_, for_tools_;
  TemplateHabits habits_;
  TypedTokens typed_tokens_;
};

}  // namespace backspool
