// Clients send a conversation in OpenAI's form, and a template may misread that without a word.
#pragma once

#include "framework/chat/habits.h"

namespace backspool {

/// Takes normalised messages. Each call gets an id that the template takes, and is followed by its
/// own result. What the template would drop or misplace goes where it reads it.
jinja::List arranged_messages(jinja::List messages, const TemplateHabits& habits);

/// Each tool gets a description and parameters, if the template cannot do without them.
jinja::Value arranged_tools(const jinja::Value& tools, const TemplateHabits& habits);

}  // namespace backspool
