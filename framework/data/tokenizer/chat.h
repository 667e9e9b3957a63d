#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "framework/data/tokenizer/tokenizer.h"

namespace backspool {

struct ChatPrompt {
  std::vector<int32_t> ids;
  int32_t end_of_turn = -1;
};

/// One message from the user, up to where the assistant's answer begins, in the format that the
/// tokenizer's template has: ChatML, Llama 3 or Mistral. Refuses any other.
ChatPrompt chat_prompt(const Tokenizer& tokenizer, std::string_view message);

}  // namespace backspool
