// What a reply must be, and what is read out of it: schemas, patterns, tool calls and reasoning.
#pragma once

#include "framework/chat/chat_template.h"
#include "framework/chat/reply_parser.h"
#include "framework/generation/request.h"
#include "runs/settings/options.h"

namespace backspool {

struct ReplyOptions {
  std::string json_schema;  ///< Its text, or a file.
  std::string regex;
  std::string tools;  ///< The same. They stand in for a chat's own.
  std::string tool_choice = "auto", reasoning_effort;
  bool parallel_tool_calls = true;

  // Not options.
  std::string named_tool;          ///< The one that is required, whatever its name is.
  bool needs_calls = false;        ///< Whether tools are refused if their calls cannot be read.
  bool is_compiled_later = false;  ///< Then a request has its grammar, but no constraint yet.

  void add_options(Options& options);
  /// Gives a chat the variables that these options stand for, unless it has them.
  void add_variables(Chat& chat) const;
};

/// A refusal, with the field of a chat request that is at fault.
class ReplyFieldError : public InputError {
 public:
  ReplyFieldError(const char* name, const std::string& message)
      : InputError(message), field(name) {}
  const char* field;
};

/// For a text that is continued: gives the request any grammar.
void constrain_text(GenerationRequest& request, const ReplyOptions& options,
                    const Tokenizer* tokenizer);

/// For a request that has a chat's prompt: gives it any grammar, and the rules to read it by.
void prepare_reply(GenerationRequest& request, const ReplyOptions& options, const Chat& chat,
                   const ChatTemplate& format, const std::shared_ptr<const ReplyForm>& form,
                   const Tokenizer& tokenizer);

}  // namespace backspool
