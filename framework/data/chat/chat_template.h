// From messages to the text and the tokens that a model was taught to expect, as transformers'
// apply_chat_template does it.
#pragma once

#include <ctime>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "framework/data/jinja/template.h"
#include "framework/data/tokenizer/tokenizer.h"

namespace backspool {

/// What a template is given.
struct Chat {
  /// A JSON list of messages, or an object with `messages` and other variables. `place` is what a
  /// refusal calls the text.
  static Chat from_json(std::string_view text, const std::string& place);
  /// With no messages yet. The variables are an object's keys, and its `chat_template_kwargs`.
  static Chat with_variables_of(std::string_view object, const std::string& place);
  void add(std::string_view role, std::string_view content);

  jinja::List messages;
  /// Such as `tools` and `enable_thinking`. They replace the tokenizer's, such as `bos_token`.
  jinja::Entries variables;
  /// Whether the text goes on to where a reply would begin.
  bool add_generation_prompt = true;
  std::optional<std::tm> time;  ///< For `strftime_now`; by default, the local time.
};

/// Refuses what is not a list of objects that each have a role.
void check_messages(const jinja::Value& messages, const std::string& place);
/// Joins each message's text parts by line ends, and refuses other content that is no text, unless
/// it is a tool's. Most templates would drop or misprint those without a word.
jinja::List with_plain_content(jinja::List messages, const std::string& place);

/// Any number of threads may use one. Every failure is an InputError.
class ChatTemplate {
 public:
  /// Refuses a tokenizer that has no template.
  explicit ChatTemplate(std::shared_ptr<const Tokenizer> tokenizer);

  jinja::Rendering render(const Chat& chat) const;
  /// The template writes any BOS, so none is added.
  std::vector<int32_t> encode(const Chat& chat) const;

  /// The added token with which the template ends a reply; -1 if it has none.
  int32_t end_of_turn() const { return end_of_turn_; }
  /// The texts that may end a reply: that token's, and another if earlier replies end otherwise.
  const std::vector<std::string>& closings() const { return closings_; }
  /// What ends an earlier reply, if the template leaves the last one open, as GLM's does.
  const std::string& unwritten_ending() const { return unwritten_ending_; }
  /// Whether {% generation %} tags say which text of this chat is the model's.
  bool marks_replies(const Chat& chat) const { return template_for(chat).marks_generation(); }
  bool reads_clock() const { return mentions("strftime_now"); }
  /// Most templates drop or misprint what they do not know, without a word. So this refuses such
  /// a role, or a message of nothing but such tool calls. An unknown `developer` becomes `system`.
  jinja::List as_it_knows(jinja::List messages) const;

 private:
  /// Whether a template's source has this text.
  bool mentions(std::string_view text) const;
  const jinja::Template& template_for(const Chat& chat) const;
  bool find_closings(jinja::Entries variables);

  std::shared_ptr<const Tokenizer> tokenizer_;
  std::optional<jinja::Template> usual_, for_tools_;
  int32_t end_of_turn_ = -1;
  std::vector<std::string> closings_;
  std::string unwritten_ending_;
};

/// What `chat_template` names: a Jinja file in place of the tokenizer's templates, or `none`. An
/// empty name changes nothing.
std::shared_ptr<const Tokenizer> with_chat_template(std::shared_ptr<const Tokenizer> tokenizer,
                                                    const std::string& name);

}  // namespace backspool
