// A chat template in Go's template language, for Ollama.
//
// Jinja cannot be translated in general. But in a chat of plain text, nearly every template only
// puts fixed text between the messages. So a few chats are rendered to find that text, and longer
// ones to check it.
#pragma once

#include <memory>
#include <string>

#include "framework/tokenizer/tokenizer.h"

namespace backspool::gguf {

/// Without a chat template, it is the bare prompt. Notes a template that it cannot follow.
std::string go_template(const std::shared_ptr<const Tokenizer>& tokenizer);

}  // namespace backspool::gguf
