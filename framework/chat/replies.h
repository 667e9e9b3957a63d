#pragma once

#include <span>
#include <vector>

#include "framework/chat/chat_template.h"

namespace backspool {

/// The bytes of the `wanted` replies in `whole`, which is the chat's rendering: from the end of a
/// reply's header through its end-of-turn token, or what {% generation %} tags mark. They ascend.
std::vector<Range> find_replies(const ChatTemplate& format, const Chat& chat,
                                std::span<const size_t> wanted, const jinja::Rendering& whole);

}  // namespace backspool
