#include "framework/data/tokenizer/chat.h"

#include <array>
#include <ctime>

#include "framework/data/text.h"

namespace backspool {
namespace {

bool holds(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

/// The system turn that a ChatML template writes out in full for chats that have none. In Qwen2.5's
/// template, an earlier turn is for tools, and stays open.
std::string default_system_turn(const std::string& source) {
  constexpr std::string_view kOpen = "<|im_start|>system\n", kClose = "<|im_end|>\n";
  const std::string text = replaced(source, "\\n", "\n");
  for (size_t at = 0; (at = text.find(kOpen, at)) != std::string::npos; ++at) {
    std::string turn = text.substr(at, text.find_first_of("'\"", at) - at);
    if (turn.ends_with(kClose)) return turn;
  }
  return "";
}

/// From 3.1 on, Llama's templates begin with dates. 3.2's looks at the clock.
std::string llama_system_turn(const std::string& source) {
  if (!holds(source, "Cutting Knowledge Date")) return "";
  std::array<char, 32> date{"26 Jul 2024"};
  if (holds(source, "strftime_now")) {
    const std::time_t now = std::time(nullptr);
    std::strftime(date.data(), date.size(), "%d %b %Y", std::localtime(&now));
  }
  return fmt::format(
      "<|start_header_id|>system<|end_header_id|>\n\nCutting Knowledge Date: December 2023\nToday "
      "Date: {}\n\n<|eot_id|>",
      date.data());
}

}  // namespace

ChatPrompt chat_prompt(const Tokenizer& tokenizer, std::string_view message) {
  const std::string& source = tokenizer.chat_template();
  if (source.empty()) refuse("the model has no chat template; leave out --instruct");
  const std::string_view bos = tokenizer.bytes_of(tokenizer.bos());
  if (holds(source, "<|im_start|>")) {
    const std::string text =
        fmt::format("{}{}<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
                    holds(source, "bos_token") ? bos : "", default_system_turn(source), message);
    return {tokenizer.encode(text), tokenizer.added_token("<|im_end|>")};
  }
  if (holds(source, "<|start_header_id|>")) {
    const std::string text = fmt::format(
        "{}{}<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|><|start_header_id|>assistant<|"
        "end_header_id|>\n\n",
        bos, llama_system_turn(source), trimmed(message));
    return {tokenizer.encode(text), tokenizer.added_token("<|eot_id|>")};
  }
  if (holds(source, "[INST]")) {  // Its versions differ in their spaces.
    const auto space_if = [&](std::string_view part) { return holds(source, part) ? " " : ""; };
    const std::string text = fmt::format("{}{}[INST]{}{}{}[/INST]", bos, space_if("' [INST]"),
                                         space_if("[INST] "), message, space_if(" [/INST]"));
    return {tokenizer.encode(text), tokenizer.eos()};
  }
  refuse(
      "the model's chat template is not ChatML, Llama 3 or Mistral; leave out --instruct, and "
      "write the prompt in its format");
}

}  // namespace backspool
