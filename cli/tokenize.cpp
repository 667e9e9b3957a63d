#include <fmt/ranges.h>

#include "cli/commands.h"
#include "cli/console.h"
#include "framework/chat/chat_template.h"
#include "framework/io/json_writer.h"
#include "framework/io/text.h"
#include "runs/generating/sampling.h"
#include "runs/loading/named_template.h"

namespace backspool::cli {

void tokenize_command(const Invocation& given) {
  Invocation invocation = given;
  invocation.unused = {"Device"};
  std::string name, text, file, messages, chat_template;
  bool decode = false, no_special = false, render = false, no_generation_prompt = false,
       continue_final_message = false, json = false;
  Runtime runtime;
  Options options;
  options.add("model", &name, "a model, a tokenizer.json, or byte").alias("m").alias("tokenizer");
  options.add("prompt", &text, "the text, or with --decode the ids").alias("p");
  options.add("file", &file, "a file that holds them [standard input]").alias("f");
  options.add("decode", &decode, "turn ids into text");
  options.add("no_special", &no_special, "add no BOS or EOS");
  options.add("json", &json, "print a JSON object");
  const Heading chat(options, "Chat");
  options.add("messages", &messages,
              "a JSON file of messages, for the chat template; - is standard input");
  options.add("render", &render, "print their text, not its ids");
  options.add("no_generation_prompt", &no_generation_prompt, "end them without a reply's header");
  options.add("continue_final_message", &continue_final_message,
              "end them within the last message");
  options.add("chat_template", &chat_template, "a Jinja file, chatml or a model [the model's]");
  runtime.add_training_options(options);
  invocation.parse(options);
  if (name.empty()) refuse("name a model or a tokenizer.json with -m");
  if (options.is_given("prompt") && !file.empty())
    refuse("give the text with -p or with -f, not both");
  if (!messages.empty() && (options.is_given("prompt") || !file.empty() || decode))
    refuse("--messages cannot be used with -p, -f or --decode");
  if (messages.empty() &&
      (render || no_generation_prompt || continue_final_message || !chat_template.empty()))
    refuse(
        "--render, --no-generation-prompt, --continue-final-message and --chat-template need "
        "--messages");

  const auto print_ids = [&](const std::vector<int32_t>& ids) {
    print_result(json ? json_line({{"ids", ids}}) : fmt::format("{}\n", fmt::join(ids, " ")));
  };
  const auto tokenizer = find_tokenizer(name, runtime.base_model);
  if (!messages.empty()) {
    const ChatTemplate format(with_chat_template(tokenizer, chat_template));
    Chat chat =
        Chat::from_json(read_prompt_file(messages), messages == "-" ? "standard input" : messages);
    if (continue_final_message) chat.continue_final_message = true;
    if (no_generation_prompt || continue_final_message) chat.add_generation_prompt = false;
    if (!render) return print_ids(format.encode(chat));
    text = format.render(chat).text;
    return print_result(json ? json_line({{"text", text}}) : text);
  }
  if (!options.is_given("prompt")) {
    text = read_prompt_file(file.empty() ? "-" : file, {.any_bytes = true, .keep_line_ends = true});
  }
  if (!decode) {
    if (valid_length(text) < text.size() && !tokenizer->takes_any_bytes()) {
      note("note: byte {} is not UTF-8; such bytes are encoded one by one", valid_length(text) + 1);
    }
    return print_ids(encode_prompt(*tokenizer, text, !no_special));
  }
  const std::string decoded = decode_ids(*tokenizer, parse_ids(text));
  print_result(json ? json_line({{"text", decoded}}) : decoded + "\n");
}

}  // namespace backspool::cli
