// The grammar of a whole reply: any reasoning, and then its text or its calls, in the model's form.
#pragma once

#include "framework/chat/reply_parser.h"
#include "framework/grammar/ebnf.h"

namespace backspool {

enum class ToolChoice : uint8_t { automatic, none, required };

/// `format` is the expression that the text must match, if there is one. Returns nothing if the
/// reply is free. With `ToolChoice::none`, the rules have the tools that must not be called.
std::optional<std::string> reply_expression(Ebnf& grammar, const ReplyRules& rules,
                                            ToolChoice choice,
                                            const std::optional<std::string>& format);

}  // namespace backspool
