// The fields that only a chat has, and those that say what a reply must be.
#include "framework/chat/jinja/printing.h"
#include "server/api_request.h"

namespace backspool::server {
namespace {

/// Fields that say where a chat's prompt ends.
constexpr std::array kEndingFields = {"add_generation_prompt", "continue_final_message"};

void read_tool_choice(const Json& field, ReplyOptions& reply) {
  if (field.is_object() && field["type"].string("function") == "function") {
    reply.tool_choice = "required";
    reply.named_tool = field["function"]["name"].string();
    if (!reply.named_tool.empty()) return;
  } else if (field.is_string()) {
    reply.tool_choice = field.string();
    if (std::set<std::string>{"auto", "none", "required"}.contains(reply.tool_choice)) return;
  }
  field.refuse_value(
      R"(give auto, none, required or {"type": "function", "function": {"name": ...}})");
}

}  // namespace

void ApiReader::read_format(RequestBody& body, ReplyOptions& reply) {
  reply.is_compiled_later = true;
  if (body.has("response_format") || body.has("regex")) {  // They replace the server's own.
    reply.json_schema.clear();
    reply.regex.clear();
  }
  body.read("regex", [&](const Json& field) {
    if (!field) return;
    reply.regex = field.string();
    if (reply.regex.empty()) field.refuse_value("it must not be empty");
  });
  body.read("response_format", [&](const Json& field) {
    const std::string type = field ? field["type"].string() : "text";
    if (type == "text") return;
    if (type != "json_object" && type != "json_schema")
      field["type"].refuse_value("give text, json_object or json_schema");
    reply.json_schema = R"({"type": "object"})";
    if (type == "json_object") return;
    const Json schema = field["json_schema"]["schema"];
    if (!schema.is_object()) schema.refuse_value("it must be a JSON Schema");
    reply.json_schema =
        to_json(*body.ordered().find("response_format")->find("json_schema")->find("schema"));
  });
}

Chat ApiReader::read_chat(RequestBody& body, ReplyOptions& reply) const {
  maker_.chat_template();  // Without one, the messages are not to blame.
  const jinja::Value& all = body.ordered();
  Chat chat;
  body.read("messages", [&](const Json& field) {
    if (field.items().empty()) field.refuse_value("give objects that each have a role and content");
    check_messages(*all.find("messages"), "messages");
    chat.messages = all.find("messages")->items();
  });
  body.read("chat_template_kwargs", [&](const Json& field) {
    for (const char* name : kEndingFields) field[name].boolean(false);
    if (field) chat.variables = all.find("chat_template_kwargs")->entries();
  });
  body.read("reasoning_effort", [&](const Json& field) {
    Options table;
    reply.add_options(table);
    if (field) table.apply({{"reasoning_effort", field.string()}});
  });
  body.read("tools", [&](const Json& field) {
    for (const Json& tool : field.items()) {
      if (tool["type"].string("function") != "function")
        tool["type"].refuse_value("only functions are supported");
      tool["function"]["name"].string();
      tool["function"]["strict"].boolean(false);
      reply.needs_calls = true;
    }
    if (reply.needs_calls) jinja::put(chat.variables, "tools", *all.find("tools"));
  });
  body.read("tool_choice", [&](const Json& field) {
    if (field) read_tool_choice(field, reply);
  });
  reply.parallel_tool_calls = body.flag("parallel_tool_calls", reply.parallel_tool_calls);
  for (const char* name : kEndingFields) body.flag(name);
  blaming("continue_final_message", [&] { chat.read_ending(body.json()); });
  return chat;
}

ApiRequest ApiReader::chat(std::string_view text) const {
  RequestBody body = open(text);
  ApiRequest api{.is_chat = true, .has_logprobs = body.flag("logprobs")};
  const int64_t alternatives =
      body.integer("top_logprobs", 0, GenerationRequest::kMostAlternatives, 0);
  if (alternatives > 0 && !api.has_logprobs)
    throw HttpError(400, "top_logprobs needs logprobs to be true", "top_logprobs");
  SampleOptions options = read_options(body, api);
  options.defaults.max_new_tokens = std::min(context_, kLongestDefault);
  Chat chat = read_chat(body, options.reply);
  api.requests = {blaming("messages", [&] { return maker_.from_chat(options, std::move(chat)); })};
  body.integer("max_tokens", kUnset, INT32_MAX, 0);  // The older name, which the newer overrides.
  complete(body, body.has("max_completion_tokens") ? "max_completion_tokens" : "max_tokens",
           alternatives, api);
  return api;
}

}  // namespace backspool::server
