// A request to /v1/responses is a chat in other words, so it is rewritten as one.
#include <algorithm>

#include "framework/chat/jinja/printing.h"
#include "server/api_request.h"

namespace backspool::server {
namespace {

using Item = jinja::Value;

Item text_of_parts(const Json& content) {
  if (!content.is_array()) return content.string("");
  std::string text;
  for (const Json& part : content.items()) {
    const std::string type = part["type"].string();
    if (!type.ends_with("text") && type != "refusal")
      part["type"].refuse_value("only text is supported");
    text += (text.empty() ? "" : "\n") + part[type == "refusal" ? "refusal" : "text"].string();
  }
  return text;
}

/// A reply's reasoning, text and calls are items of their own, which here become one message.
class MessageList {
 public:
  void add(const Json& item) {
    const std::string type = item["type"].string("message");
    if (type == "reasoning") {
      end_reply();
      if (item["content"]) jinja::put(reply_, "reasoning_content", text_of_parts(item["content"]));
    } else if (type == "function_call") {
      const jinja::Entries function = {{"name", item["name"].string()},
                                       {"arguments", item["arguments"].string()}};
      calls_.emplace_back(jinja::Entries{
          {"id", item["call_id"].string()}, {"type", "function"}, {"function", function}});
    } else if (type == "function_call_output") {
      add_message({{"role", "tool"},
                   {"tool_call_id", item["call_id"].string()},
                   {"content", text_of_parts(item["output"])}});
    } else if (type != "message") {
      item["type"].refuse_value("give a message, reasoning, a function_call or its output");
    } else if (item["role"].string() == "assistant") {
      if (jinja::find(reply_, "content") != nullptr) end_reply();
      jinja::put(reply_, "content", text_of_parts(item["content"]));
    } else {
      add_message({{"role", item["role"].string()}, {"content", text_of_parts(item["content"])}});
    }
  }
  void add_message(jinja::Entries message) {
    end_reply();
    messages_.emplace_back(std::move(message));
  }
  jinja::List finish() {
    end_reply();
    return std::move(messages_);
  }

 private:
  void end_reply() {
    if (!calls_.empty()) jinja::put(reply_, "tool_calls", std::exchange(calls_, {}));
    if (reply_.empty()) return;
    if (jinja::find(reply_, "content") == nullptr) jinja::put(reply_, "content", "");
    reply_.insert(reply_.begin(), {"role", "assistant"});
    messages_.emplace_back(std::exchange(reply_, {}));
  }

  jinja::List messages_, calls_;
  jinja::Entries reply_;
};

/// The chat API has an object's other members under one that is named by its type.
Item nested_by_type(const Item& flat) {
  const Item* type = flat.is(jinja::Kind::dict) ? flat.find("type") : nullptr;
  if (type == nullptr || !type->is(jinja::Kind::string)) return flat;
  jinja::Entries inner = without_field(flat, "type").entries();
  std::erase_if(inner, [](const auto& entry) { return entry.second.is_null(); });
  return jinja::Entries{{"type", *type}, {*type, inner}};
}

jinja::List messages_of_response(RequestBody& body) {
  MessageList list;
  body.read("instructions", [&](const Json& field) {
    if (field) list.add_message({{"role", "system"}, {"content", field.string()}});
  });
  body.read("input", [&](const Json& field) {
    if (!field.is_array()) return list.add_message({{"role", "user"}, {"content", field.string()}});
    for (const Json& item : field.items()) list.add(item);
  });
  jinja::List messages = list.finish();
  if (messages.empty())
    throw HttpError(400, "input has no message; give a text or a list of items", "input");
  return messages;
}

/// By the chat's names.
const std::map<std::string, std::string>& response_field_names() {
  static const std::map<std::string, std::string> kNames = {
      {"messages", "input"},
      {"max_completion_tokens", "max_output_tokens"},
      {"response_format", "text.format"},
      {"verbosity", "text.verbosity"},
      {"reasoning_effort", "reasoning.effort"}};
  return kNames;
}

/// What has another shape in a chat is checked here, so that a refusal speaks of this one.
void check_flat_fields(RequestBody& body) {
  body.read("text", [](const Json& field) {
    const Json format = field["format"];
    const std::string type = format ? format["type"].string() : "text";
    if (type != "text" && type != "json_object" && type != "json_schema")
      format["type"].refuse_value("give text, json_object or json_schema");
    if (type == "json_schema" && !format["schema"].is_object())
      format["schema"].refuse_value("it must be a JSON Schema");
  });
  body.read("tools", [](const Json& field) {
    for (const Json& tool : field.items()) {
      if (tool["type"].string() != "function")
        tool["type"].refuse_value("only functions are supported");
      tool["name"].string();
      tool["strict"].boolean(false);
    }
  });
  body.read("tool_choice", [](const Json& field) {
    const bool is_right =
        field.is_object()
            ? field["type"].string() == "function" && !field["name"].string().empty()
            : std::set<std::string>{"auto", "none", "required"}.contains(field.string("auto"));
    if (!is_right)
      field.refuse_value(R"(give auto, none, required or {"type": "function", "name": ...})");
  });
  if (body.integer("top_logprobs", 0, INT32_MAX, 0) > 0) throw unsupported_field("top_logprobs");
}

}  // namespace

ApiRequest ApiReader::response(std::string_view text) const {
  RequestBody body = open(text);
  const Item& all = body.ordered();
  for (const char* field : {"previous_response_id", "conversation", "background"}) {
    if (body.has(field) && all.find(field)->is_true()) {
      throw HttpError(400,
                      fmt::format("{} needs stored responses, and none are kept; send the whole "
                                  "conversation as input",
                                  field),
                      field, "unsupported_parameter");
    }
  }
  for (const char* field : {"messages", "n", "logprobs", "response_format", "reasoning_effort"}) {
    if (body.has(field)) throw unsupported_field(field);
  }
  check_flat_fields(body);
  jinja::Entries chat = all.entries();
  std::erase_if(chat, [](const auto& entry) {
    static const std::set<std::string> kRewritten = {
        "input", "instructions", "text", "reasoning", "max_output_tokens", "include", "background"};
    return kRewritten.contains(entry.first.string());
  });
  jinja::put(chat, "messages", messages_of_response(body));
  if (body.has("max_output_tokens"))
    jinja::put(chat, "max_completion_tokens", body.integer("max_output_tokens", 0, INT32_MAX, 0));
  body.read("reasoning", [&](const Json& field) {
    if (field["effort"]) jinja::put(chat, "reasoning_effort", field["effort"].string());
  });
  body.read("text", [&](const Json& field) {
    if (field["verbosity"]) jinja::put(chat, "verbosity", field["verbosity"].string());
    if (field["format"])
      jinja::put(chat, "response_format", nested_by_type(*all.find("text")->find("format")));
  });
  body.read("include", [&](const Json& field) {
    for (const Json& name : field.items()) {
      if (name.string() != "reasoning.encrypted_content") name.refuse_value("it is not supported");
    }
  });
  body.read("tools", [&](const Json& field) {
    if (field.items().empty()) return;
    jinja::List tools = all.find("tools")->items();
    std::ranges::transform(tools, tools.begin(), nested_by_type);
    jinja::put(chat, "tools", tools);
  });
  if (body.has("tool_choice"))
    jinja::put(chat, "tool_choice", nested_by_type(*all.find("tool_choice")));

  ApiRequest api;
  try {
    api = this->chat(jinja::to_json(chat));
  } catch (const HttpError& error) {
    throw error.renamed(response_field_names());
  }
  jinja::Entries echoed = {
      {"tools", jinja::List()}, {"tool_choice", "auto"}, {"parallel_tool_calls", true}};
  for (const char* field : {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls",
                            "reasoning", "temperature", "text", "tool_choice", "tools", "top_p"}) {
    if (body.has(field)) jinja::put(echoed, field, *all.find(field));
  }
  api.response_settings = jinja::to_json(echoed);
  return api;
}

}  // namespace backspool::server
