#include "framework/chat/chat_template.h"

#include <algorithm>

#include "framework/chat/arrangement.h"
#include "framework/chat/jinja/strings.h"
#include "framework/core/reporting.h"
#include "framework/io/text.h"

namespace backspool {

namespace {

void remove_veils(jinja::Rendering& rendering) {
  std::string& text = rendering.text;
  for (size_t at = text.size(); (at = text.rfind(kVeil, at)) != std::string::npos;) {
    text.erase(at, kVeil.size());
    for (Range& range : rendering.generations) {
      for (int64_t* edge : {&range.first, &range.end})
        *edge -= std::clamp<int64_t>(*edge - static_cast<int64_t>(at), 0, kVeil.size());
    }
  }
}

}  // namespace

Chat Chat::from_json(std::string_view text, const std::string& place) {
  const Json checked = Json::parse(text, place);
  jinja::Value messages = jinja::Value::from_json(text);
  Chat chat;
  if (checked.is_object()) {
    chat = with_variables_of(text, place);
    messages = checked["messages"] ? jinja::Value(*messages.find("messages")) : jinja::Value();
  }
  messages = in_usual_spelling(messages);
  check_messages(messages, place);
  chat.messages = messages.items();
  return chat;
}

Chat Chat::with_variables_of(std::string_view object, const std::string& place) {
  const Json checked = Json::parse(object, place), nested = checked["chat_template_kwargs"];
  const jinja::Value all = jinja::Value::from_json(object);
  Chat chat{.variables = all.entries()};
  chat.read_ending(checked);
  if (!nested) return chat;
  std::erase_if(chat.variables,
                [&](const auto& variable) { return nested.has(variable.first.string()); });
  const jinja::Entries& more = all.find("chat_template_kwargs")->entries();
  chat.variables.insert(chat.variables.end(), more.begin(), more.end());
  return chat;
}

void Chat::read_ending(const Json& object) {
  const auto flag = [&](const char* name, bool fallback) {
    return object[name].boolean(object["chat_template_kwargs"][name].boolean(fallback));
  };
  continue_final_message = flag("continue_final_message", false);
  add_generation_prompt = flag("add_generation_prompt", !continue_final_message);
  if (continue_final_message && add_generation_prompt)
    refuse("continue_final_message and add_generation_prompt are both true; choose one");
}

void Chat::add(std::string_view role, std::string_view content) {
  messages.emplace_back(jinja::Entries{{"role", role}, {"content", content}});
}

ChatTemplate::ChatTemplate(std::shared_ptr<const Tokenizer> tokenizer)
    : tokenizer_(std::move(tokenizer)) {
  const std::map<std::string, std::string>& sources = tokenizer_->chat_settings().templates;
  if (sources.empty())
    refuse(
        "the model has no chat template; set --chat-template to chatml, to another model or to a "
        "Jinja file");
  if (sources.contains("default")) usual_.emplace(sources.at("default"), "the chat template");
  if (sources.contains("tool_use"))
    for_tools_.emplace(sources.at("tool_use"), "the chat template for tools");
  habits_ = TemplateHabits(*this, *tokenizer_);
  typed_tokens_ = TypedTokens(*tokenizer_, habits_.turns);
}

const jinja::Template& ChatTemplate::template_for(const Chat& chat) const {
  const jinja::Value* tools = jinja::find(chat.variables, "tools");
  if (for_tools_ && tools != nullptr && !tools->is_null()) return *for_tools_;
  if (!usual_)
    refuse("none of the model's chat templates is named default; name a file with --chat-template");
  return *usual_;
}

// A message that is to be continued gets a mark at its end, and the text is cut there.
jinja::Rendering ChatTemplate::render(const Chat& chat) const {
  if (!chat.continue_final_message) return render_whole(chat);
  const std::string mark = "Qz7continued";
  const jinja::Value* content = chat.messages.back().find("content");
  if (content == nullptr || !content->is(jinja::Kind::string))
    refuse("continue_final_message needs a last message whose content is a string");
  Chat marked = chat;
  marked.messages.back() =
      with_field(chat.messages.back(), "content", content->string() + mark + " ");
  std::string text = render_whole(marked).text;
  const size_t end = text.rfind(mark);
  if (end == std::string::npos)
    refuse("continue_final_message is set, but the chat template drops the last message");
  // If the space is gone, the template trims its messages, and the model never saw one end so.
  const bool is_trimmed = text[end + mark.size()] != ' ';
  text.resize(end);
  return {is_trimmed ? std::string(jinja::strip(text, jinja::Ends::right)) : text};
}

jinja::Rendering ChatTemplate::render_whole(const Chat& chat) const {
  // Of two variables with one name, the later counts.
  jinja::Entries variables = {{"tools", jinja::Value::none()}, {"documents", jinja::Value::none()}};
  for (const auto& [name, text] : tokenizer_->chat_settings().tokens)
    variables.emplace_back(name, text);
  variables.insert(variables.end(), chat.variables.begin(), chat.variables.end());
  variables.emplace_back("messages", chat.messages);
  variables.emplace_back("add_generation_prompt", chat.add_generation_prompt);
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  jinja::Rendering rendering =
      template_for(chat).render(variables, chat.time ? *chat.time : *localtime_r(&now, &local));
  // The template may have escaped a seam. Two take as many bytes, so nothing moves.
  rendering.text = replaced(rendering.text, R"(\ufdd0\ufdef)", fmt::format("{0}{0}", kSeam));
  remove_veils(rendering);
  return rendering;
}

std::vector<int32_t> ChatTemplate::encode(const Chat& chat) const {
  std::vector<int32_t> ids;
  tokenizer_->encode_part(render(chat).text, Origin::start, ids, kSeam);
  return ids;
}

bool ChatTemplate::mentions(std::string_view text) const {
  return std::ranges::any_of(tokenizer_->chat_settings().templates, [&](const auto& named) {
    return named.second.find(text) != std::string::npos;
  });
}

jinja::Value ChatTemplate::with_known_role(const jinja::Value& message) const {
  static const std::map<std::string, std::string> kOtherNames = {
      {"developer", "system"}, {"observation", "tool"}, {"function", "tool"}};
  const std::string& role = message.find("role")->string();
  if (role == "system" || role == "user" || role == "assistant" || role == "tool") return message;
  // Every template that has tools names `function`, though not as a role.
  const bool is_dropped = role == "function" || (role == "developer" && habits_.drops_developer);
  if (!is_dropped && (mentions("'" + role + "'") || mentions('"' + role + '"'))) return message;
  if (!kOtherNames.contains(role)) {
    refuse("the chat template knows no role {}; messages may be of system, user, assistant or tool",
           excerpt(role));
  }
  return with_field(message, "role", kOtherNames.at(role));
}

Chat ChatTemplate::normalized(Chat chat, bool trusts_special_tokens,
                              std::set<std::string>* typed) const {
  std::set<std::string> unwanted;
  const auto as_text = [&](const jinja::Value& value) {
    return trusts_special_tokens ? value : typed_tokens_.as_text(value, typed ? *typed : unwanted);
  };
  chat.messages = plain_messages(chat.messages, "messages");
  for (jinja::Value& message : chat.messages) {
    if (message.find("tool_calls") != nullptr && !message.find("content")->is_true() &&
        !mentions("tool_calls")) {
      refuse(
          "the chat template knows no tool_calls; give those messages a content, or use a template "
          "that has tools");
    }
    message = as_text(habits_.suited(with_known_role(message)));
  }
  for (auto& [name, value] : chat.variables) {
    if (!tokenizer_->chat_settings().tokens.contains(to_text(name))) value = as_text(value);
  }
  return chat;
}

Chat ChatTemplate::as_prompt(Chat chat, bool trusts_special_tokens) const {
  chat = normalized(std::move(chat), trusts_special_tokens);
  chat.messages = arranged_messages(std::move(chat.messages), habits_);
  for (auto& [name, value] : chat.variables) {
    if (name == "tools") value = arranged_tools(value, habits_);
  }
  return chat;
}

}  // namespace backspool
