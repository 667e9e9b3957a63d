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
};

}  // namespace backspool
