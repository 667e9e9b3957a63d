#include "runs/generating/prompt_file.h"

#include <sstream>

#include "framework/chat/jinja/printing.h"
#include "framework/core/reporting.h"

namespace backspool {
namespace {

Setting setting_from(std::string_view key, const Json& value) {
  if (value.is_object() || (value.is_array() && key != "stop"))
    value.refuse_value("give a text, a number, true or false");
  Setting setting{std::string(key)};
  for (const Json& item : value.is_array() ? value.items() : std::vector{value})
    setting.values.push_back(item.is_string() ? item.string() : item.dump());
  return setting;
}

/// A line of a dataset has the reply that is to be drawn.
Chat without_last_reply(Chat chat) {
  const jinja::Value& last = chat.messages.back();
  const bool is_reply = has_role(last, "assistant") || has_role(last, "function_call");
  if (!is_reply || !chat.add_generation_prompt || chat.messages.size() == 1) return chat;
  note_once("note: a conversation that ends with a reply is given without it");
  chat.messages.pop_back();
  return chat;
}

GenerationRequest request_of_line(const std::string& text, SampleOptions own,
                                  const RequestMaker& maker) {
  const Json line = Json::parse(text, "it");
  if (!line.is_object() || !line["prompt"] == !line["messages"])
    refuse("it needs either a prompt or messages");
  Options options;
  own.add_sampling_options(options);
  options.add("num_samples", &own.num_samples, "").alias("n").between(1, 4096);
  options.add("max_completion_tokens", &own.max_new_tokens, "").at_least(0);
  options.add("instruct", &own.instruct, "");
  for (const auto& [key, value] : line.members()) {
    if (key == "prompt" || key == "messages" || key == "chat_template_kwargs" || !value) continue;
    if (key == "add_generation_prompt" || key == "continue_final_message") continue;
    if (key == "chat_template") refuse("give the chat template with --chat-template");
    if (key == "tools") continue;
    if (key == "json_schema" && value.is_object()) {
      own.reply.json_schema = to_json(*jinja::Value::from_json(text).find(key));
    } else if (options.find(key) != nullptr) {
      options.apply({setting_from(key, value)});
    } else {
      note_once(fmt::format("note: the prompts' {} is no option, so only a chat template sees it",
                            excerpt(key)));
    }
  }
  if (line["messages"])
    return maker.from_chat(own, without_last_reply(Chat::from_json(text, "it")));
  if (!line["prompt"].is_array())
    return maker.from_prompt(own, line["prompt"].string(), Chat::with_variables_of(text, "it"));
  std::vector<int32_t> ids;
  for (const Json& id : line["prompt"].items()) {
    if (id.is_object() || id.is_string())
      refuse("its prompt must be one text or a list of ids; a conversation goes under messages");
    ids.push_back(static_cast<int32_t>(id.integer(0, INT32_MAX)));
  }
  return maker.from_ids(own, std::move(ids));
}

}  // namespace

std::vector<GenerationRequest> read_requests(const std::string& file, SampleOptions common,
                                             const ModelSource& source) {
  if (!common.prompt.empty() || !common.file.empty())
    refuse("give one prompt with -p or -f, or many with --prompts, not both");
  const RequestMaker maker(source, common.chat_template);
  const uint64_t seed = common.seed.value_or(0);
  std::istringstream lines(read_prompt_file(file));
  std::vector<GenerationRequest> requests;
  int64_t number = 1;
  for (std::string line; std::getline(lines, line); ++number) try {
      if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
      common.seed = static_cast<int64_t>(seed + requests.size());
      requests.push_back(request_of_line(line, common, maker));
    } catch (const InputError& error) {
      refuse("{}, line {}: {}", file, number, error.what());
    }
  if (requests.empty()) refuse("{} has no prompts", file);
  return requests;
}

}  // namespace backspool
