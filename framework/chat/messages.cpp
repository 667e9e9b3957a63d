#include "framework/chat/messages.h"

#include <fmt/ranges.h>

#include <map>
#include <optional>

#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/io/json.h"
#include "framework/io/text.h"

namespace backspool {

using jinja::Kind;

namespace {

std::optional<std::string> joined_parts(const jinja::Value& content) {
  if (!content.is(Kind::list)) return std::nullopt;
  std::vector<std::string> texts;
  for (const jinja::Value& part : content.items()) {
    const jinja::Value* type = part.is(Kind::dict) ? part.find("type") : nullptr;
    const jinja::Value* text = type != nullptr && *type == "text" ? part.find("text") : nullptr;
    if (text == nullptr || !text->is(Kind::string)) return std::nullopt;
    texts.push_back(text->string());
  }
  return fmt::to_string(fmt::join(texts, "\n"));
}

jinja::Value from_share_gpt(const jinja::Value& message) {
  static const std::map<std::string, std::string> kRoles = {{"human", "user"},
                                                            {"gpt", "assistant"}};
  if (!message.is(Kind::dict) || message.find("role") != nullptr) return message;
  jinja::Entries entries = message.entries();
  for (auto& [key, value] : entries) {
    if (key == "from" && value.is(Kind::string) && kRoles.contains(value.string()))
      value = kRoles.at(value.string());
    key = key == "from" ? "role" : key == "value" ? "content" : key;
  }
  return entries;
}

jinja::Value without_absent_fields(const jinja::Value& message) {
  jinja::Entries entries = message.entries();
  std::erase_if(entries, [](const auto& entry) {
    return entry.second.is_null() || (entry.first == "tool_calls" && !entry.second.is_true());
  });
  return entries;
}

/// ShareGPT has a turn of its own for calls, and OpenAI's older messages have a field for one.
jinja::Value with_tool_calls(const jinja::Value& message, const std::string& name) {
  const bool is_turn = has_role(message, "function_call");
  const char* field = is_turn ? "content" : "function_call";
  const jinja::Value* given = message.find(field);
  if (given == nullptr || message.find("tool_calls") != nullptr) return message;
  const jinja::Value functions = given->is(Kind::string) ? json_within(given->string()) : *given;
  jinja::List calls = functions.is(Kind::list) ? functions.items() : jinja::List{functions};
  for (jinja::Value& call : calls) {
    if (!call.is(Kind::dict) || call.find("name") == nullptr)
      refuse("{} has a function_call that is not JSON with a name and arguments", name);
    call = jinja::Entries{{"type", "function"}, {"function", call}};
  }
  return with_field(with_field(without_field(message, field), "role", "assistant"), "tool_calls",
                    calls);
}

/// OpenAI's API has them as JSON in a string, which a template would encode again.
jinja::Value with_parsed_arguments(const jinja::Value& function) {
  const jinja::Value* arguments = function.find("arguments");
  if (arguments == nullptr || !arguments->is(Kind::string)) return function;
  const std::string_view text = trimmed(arguments->string());
  const jinja::Value parsed = json_within(text.empty() ? "{}" : text);
  return parsed.is(Kind::dict) ? with_field(function, "arguments", parsed) : function;
}

jinja::Value with_plain_content(const jinja::Value& message, const std::string& name) {
  const jinja::Value* content = message.find("content");
  // OpenAI's replies keep these words apart, where no template looks for them.
  const jinja::Value* refusal = message.find("refusal");
  if (refusal != nullptr && refusal->is(Kind::string) &&
      (content == nullptr || !content->is_true()))
    return with_field(message, "content", *refusal);
  if (message.find("tool_calls") != nullptr && (content == nullptr || *content == jinja::List()))
    return with_field(message, "content", "");
  if (content == nullptr) refuse("{} has no content; give it a text", name);
  if (const auto text = joined_parts(*content); text && content->is_true())
    return with_field(message, "content", *text);
  if (!has_role(message, "tool") && !content->is(Kind::string)) {
    refuse("{} has the content {}; only text is supported, so make it a string", name,
           excerpt(to_repr(*content)));
  }
  return message;
}

}  // namespace

void check_messages(const jinja::Value& messages, const std::string& place) {
  if (!messages.is(Kind::list) || !messages.is_true())
    refuse("{}: there is no list of messages; give objects that each have a role and content",
           place);
  int64_t number = 0;
  for (const jinja::Value& message : messages.items()) {
    ++number;
    const jinja::Value* role = message.is(Kind::dict) ? message.find("role") : nullptr;
    if (role == nullptr || !role->is(Kind::string))
      refuse("{}: message {} has no role; give it one, such as user or assistant", place, number);
  }
}

jinja::Value in_usual_spelling(const jinja::Value& messages) {
  if (!messages.is(Kind::list)) return messages;
  jinja::List items = messages.items();
  for (jinja::Value& message : items) message = from_share_gpt(message);
  return items;
}

jinja::List plain_messages(const jinja::Value& messages, const std::string& place) {
  const jinja::Value spelled = in_usual_spelling(messages);
  check_messages(spelled, place);
  jinja::List plain;
  for (const jinja::Value& given : spelled.items()) {
    const std::string name = fmt::format("{}: message {}", place, plain.size() + 1);
    const jinja::Value message = with_tool_calls(without_absent_fields(given), name);
    if (const jinja::Value* calls = message.find("tool_calls"); calls && !calls->is(Kind::list))
      refuse("{} has tool_calls that are not a list", name);
    plain.push_back(with_plain_content(with_calls(message, with_parsed_arguments), name));
  }
  return plain;
}

bool has_role(const jinja::Value& message, const char* role) {
  return *message.find("role") == role;
}

jinja::Value with_field(const jinja::Value& object, const jinja::Value& key, jinja::Value value) {
  jinja::Entries entries = object.entries();
  jinja::put(entries, key, std::move(value));
  return entries;
}

jinja::Value without_field(const jinja::Value& object, const jinja::Value& key) {
  jinja::Entries entries = object.entries();
  std::erase_if(entries, [&](const auto& entry) { return entry.first == key; });
  return entries;
}

jinja::Value with_function(const jinja::Value& call,
                           const std::function<jinja::Value(const jinja::Value&)>& change) {
  if (!call.is(Kind::dict)) return call;
  const jinja::Value* function = call.find("function");
  if (function == nullptr || !function->is(Kind::dict)) return change(call);
  return with_field(call, "function", change(*function));
}

jinja::Value with_calls(const jinja::Value& message,
                        const std::function<jinja::Value(const jinja::Value&)>& change) {
  if (message.find("tool_calls") == nullptr) return message;
  jinja::List calls = message.find("tool_calls")->items();
  for (jinja::Value& call : calls) call = with_function(call, change);
  return with_field(message, "tool_calls", calls);
}

jinja::Value json_within(std::string_view text) try {
  Json::parse(text, "");
  return jinja::Value::from_json(text);
} catch (const InputError&) {
  return {};
}

}  // namespace backspool
