// The many spellings of a list of messages, and the one that templates are given.
#pragma once

#include <array>
#include <string>

#include "framework/chat/jinja/value.h"

namespace backspool {

/// The names under which a reply may have its reasoning.
inline constexpr std::array kReasoningFields = {"reasoning_content", "thinking", "reasoning",
                                                "thought"};
/// The variables that tell a template to write it.
inline constexpr std::array kThinkingSwitches = {"enable_thinking", "thinking"};
/// Reasoning may also begin a reply's content, between these.
constexpr std::string_view kThinkOpen = "<think>", kThinkClose = "</think>";

/// Refuses what is not a list of objects that each have a role.
void check_messages(const jinja::Value& messages, const std::string& place);

/// ShareGPT's names become the usual ones. Anything else is returned as it is.
jinja::Value in_usual_spelling(const jinja::Value& messages);

/// The part of `ChatTemplate::normalized` that no template affects. Null fields and empty
/// `tool_calls` are dropped, a call's arguments are an object, and text parts are joined by line
/// ends. Other content is refused, unless it is a tool's.
jinja::List plain_messages(const jinja::Value& messages, const std::string& place);

bool has_role(const jinja::Value& message, const char* role);
jinja::Value with_field(const jinja::Value& object, const jinja::Value& key, jinja::Value value);
jinja::Value without_field(const jinja::Value& object, const jinja::Value& key);
/// Changes the object that has the name of a tool or a call, which may be under `function`.
jinja::Value with_function(const jinja::Value& call,
                           const std::function<jinja::Value(const jinja::Value&)>& change);
/// The same for each of a message's calls.
jinja::Value with_calls(const jinja::Value& message,
                        const std::function<jinja::Value(const jinja::Value&)>& change);

/// What a text holds as JSON; undefined if it is not JSON.
jinja::Value json_within(std::string_view text);

}  // namespace backspool
