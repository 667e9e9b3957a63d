#pragma once

#include <vector>

#include "framework/data/chat/conversation.h"

namespace backspool {

/// The bytes of each reply in `whole`, which is the conversation's rendering: from the end of the
/// reply's header through its end-of-turn token, or what {% generation %} tags mark. They ascend.
std::vector<Range> find_replies(const ChatTemplate& format, const Conversation& conversation,
                                const jinja::Rendering& whole);

}  // namespace backspool
