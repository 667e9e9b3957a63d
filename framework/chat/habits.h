// What a chat template expects and writes. No file says, so small chats are rendered to find out.
#pragma once

#include <string>
#include <vector>

#include "framework/chat/jinja/value.h"

namespace backspool {

class ChatTemplate;
class Tokenizer;

struct TemplateHabits {
  TemplateHabits() = default;
  TemplateHabits(const ChatTemplate& format, const Tokenizer& tokenizer);

  /// A message with its calls and its reasoning in the form that the template reads.
  jinja::Value suited(jinja::Value message) const;

  /// The added token with which it ends a reply; -1 if it has none.
  int32_t end_of_turn = -1;
  /// The texts that may end a reply: that token's, and another if earlier replies end otherwise.
  std::vector<std::string> closings;
  /// What ends an earlier reply, if it leaves the last one open, as GLM's does.
  std::string unwritten_ending;
  /// What follows the last reply, through its closing.
  std::string reply_ending;
  /// A prompt is any `bos`, then `first_marker`, and at its end one of the `reply_headers`.
  std::string bos, first_marker;
  std::vector<std::string> reply_headers;
  /// A rendered chat that has every mark of a turn.
  std::string turns;

  std::string reasoning_field;  ///< Empty if it reads none.
  bool wants_arguments_as_text = false;
  bool wants_null_beside_calls = false;  ///< In place of an empty content.
  bool drops_developer = false;          ///< The role, even if it names it.

  // For `arrangement.h`.
  bool drops_system_in_loops = false;   ///< It writes that turn only within a last one of the user.
  bool wants_one_system = false;        ///< It drops or refuses any but a first system turn.
  bool wants_whole_tools = false;       ///< Each with a description and parameters.
  bool wants_one_call = false;          ///< In each message.
  bool wants_results_in_reply = false;  ///< As its `tool_responses`.
  bool wants_text_as_reasoning = false;  ///< Beside calls, it refuses or misplaces a text.
  bool wants_short_ids = false;          ///< Of nine characters.
  /// With `{name}` and `{place}`, if it makes up a call's id but prints its result's as it is.
  std::string id_form;
};

}  // namespace backspool
