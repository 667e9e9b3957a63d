#pragma once

#include "framework/chat/jinja/syntax.h"
#include "framework/chat/jinja/template.h"

namespace backspool::jinja {

/// Walks the tree. `line` follows the work, for the caller's message.
Rendering run(const Syntax& syntax, const Entries& variables, const std::tm& now, int& line);

}  // namespace backspool::jinja
