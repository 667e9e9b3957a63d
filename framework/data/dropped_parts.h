// Templates drop what they do not expect, without a word. A model would then learn something other
// than its data.
#pragma once

#include <string>
#include <vector>

#include "framework/data/conversation.h"

namespace backspool {

/// Sees to it that every part of a normalised conversation is rendered. It puts back what it can,
/// and refuses the rest. Only earlier turns may lose what the template would show of the last.
/// `remarks` gains a line for each part that is put back or lost.
void keep_every_part(const ChatTemplate& format, Conversation& conversation,
                     std::vector<std::string>& remarks);

}  // namespace backspool
