#include "framework/data/chat/chat_template.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "framework/core/reporting.h"
#include "framework/data/json_writer.h"
#include "framework/data/text.h"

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

}  // namespace

Chat Chat::from_json(std::string_view text, const std::string& place) {
  const Json checked = Json::parse(text, place);
  jinja::Value messages = jinja::Value::from_json(text);
  Chat chat;
  if (checked.is_object()) {
    chat = with_variables_of(text, place);
    messages = checked["messages"] ? jinja::Value(*messages.find("messages")) : jinja::Value();
  }
  check_messages(messages, place);
  chat.messages = messages.items();
  return chat;
}

Chat Chat::with_variables_of(std::string_view object, const std::string& place) {
  const Json checked = Json::parse(object, place), nested = checked["chat_template_kwargs"];
  const jinja::Value all = jinja::Value::from_json(object);
  Chat chat{.variables = all.entries(),
            .add_generation_prompt = checked["add_generation_prompt"].boolean(
                nested["add_generation_prompt"].boolean(true))};
  if (!nested) return chat;
  for (const auto& [name, value] : all.find("chat_template_kwargs")->entries())
    jinja::put(chat.variables, name, value);
  return chat;
}

void Chat::add(std::string_view role, std::string_view content) {
  messages.emplace_back(jinja::Entries{{"role", role}, {"content", content}});
}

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

jinja::List with_plain_content(jinja::List messages, const std::string& place) {
  int64_t number = 0;
  for (jinja::Value& message : messages) {
    ++number;
    const jinja::Value* content = message.find("content");
    if (content == nullptr || content->is_null()) {
      if (message.find("tool_calls") == nullptr)
        refuse("{}: message {} has no content; give it a text", place, number);
    } else if (const auto text = joined_parts(*content); text && content->is_true()) {
      jinja::Entries entries = message.entries();
      jinja::put(entries, "content", *text);
      message = std::move(entries);
    } else if (*message.find("role") != "tool" && !content->is(Kind::string)) {
      refuse("{}: message {} has the content {}; only text is supported, so make it a string",
             place, number, excerpt(to_repr(*content)));
    }
  }
  return messages;
}

ChatTemplate::ChatTemplate(std::shared_ptr<const Tokenizer> tokenizer)
    : tokenizer_(std::move(tokenizer)) {
  const std::map<std::string, std::string>& sources = tokenizer_->chat_settings().templates;
  if (sources.empty())
    refuse("the model has no chat template; name a Jinja file with --chat-template");
  if (sources.contains("default")) usual_.emplace(sources.at("default"), "the chat template");
  if (sources.contains("tool_use"))
    for_tools_.emplace(sources.at("tool_use"), "the chat template for tools");
  // Some templates must have tools.
  if (!find_closings({})) find_closings({{"tools", jinja::List()}});
}

const jinja::Template& ChatTemplate::template_for(const Chat& chat) const {
  const jinja::Value* tools = jinja::find(chat.variables, "tools");
  if (for_tools_ && tools != nullptr && !tools->is_null()) return *for_tools_;
  if (!usual_)
    refuse("none of the model's chat templates is named default; name a file with --chat-template");
  return *usual_;
}

jinja::Rendering ChatTemplate::render(const Chat& chat) const {
  // Of two variables with one name, the later counts.
  jinja::Entries variables = {{"tools", jinja::Value::none()}, {"documents", jinja::Value::none()}};
  for (const auto& [name, text] : tokenizer_->chat_settings().tokens)
    variables.emplace_back(name, text);
  variables.insert(variables.end(), chat.variables.begin(), chat.variables.end());
  variables.emplace_back("messages", chat.messages);
  variables.emplace_back("add_generation_prompt", chat.add_generation_prompt);
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  return template_for(chat).render(variables, chat.time ? *chat.time : *localtime_r(&now, &local));
}

std::vector<int32_t> ChatTemplate::encode(const Chat& chat) const {
  return tokenizer_->encode(render(chat).text);
}

bool ChatTemplate::mentions(std::string_view text) const {
  return std::ranges::any_of(tokenizer_->chat_settings().templates, [&](const auto& named) {
    return named.second.find(text) != std::string::npos;
  });
}

jinja::List ChatTemplate::as_it_knows(jinja::List messages) const {
  for (jinja::Value& message : messages) {
    const jinja::Value* content = message.find("content");
    if ((content == nullptr || content->is_null()) && !mentions("tool_calls"))
      refuse("the chat template knows no tool_calls; give those messages a content");
    const std::string role = message.find("role")->string();
    if (role == "system" || role == "user" || role == "assistant" || role == "tool" ||
        mentions("'" + role + "'") || mentions('"' + role + '"'))
      continue;
    if (role != "developer") {
      refuse(
          "the chat template knows no role {}; messages may be of system, user, assistant or tool",
          excerpt(role));
    }
    jinja::Entries entries = message.entries();
    jinja::put(entries, "role", "system");
    message = std::move(entries);
  }
  return messages;
}

// No file names the end of a turn, so this looks at what follows a reply: when it is the last
// message, and when another comes.
bool ChatTemplate::find_closings(jinja::Entries variables) try {
  constexpr std::string_view kReply = "Qz7reply", kNext = "Qz7next";
  Chat chat{.variables = std::move(variables), .add_generation_prompt = false};
  const auto after_reply = [&] {
    const std::string text = render(chat).text;
    const size_t at = text.find(kReply);
    if (at == std::string::npos) return std::string();
    return text.substr(0, text.find(kNext)).substr(std::min(at + kReply.size(), text.find(kNext)));
  };
  chat.add("user", "Hello");
  chat.add("assistant", kReply);
  const std::string last = after_reply();
  chat.add("user", kNext);
  const std::string earlier = after_reply();
  const std::string shared(last.begin(), std::ranges::mismatch(last, earlier).in1);
  const int32_t eos = tokenizer_->eos();
  const bool shares_eos = eos >= 0 && shared.find(tokenizer_->bytes_of(eos)) != std::string::npos;
  for (const std::string& text : {last, earlier}) {
    const std::vector<int32_t> ids = tokenizer_->encode(text);
    const auto first = std::ranges::find_if(ids, [&](int32_t id) {
      const std::string_view piece = tokenizer_->bytes_of(id);
      return shares_eos ? id == eos
                        : tokenizer_->added_token(piece) == id && !trimmed(piece).empty();
    });
    if (first == ids.end()) continue;
    if (end_of_turn_ < 0) end_of_turn_ = *first;
    closings_.emplace_back(tokenizer_->bytes_of(*first));
  }
  if (!closings_.empty() && trimmed(last).empty()) {
    const size_t at = earlier.find(closings_[0]);
    if (at != std::string::npos)
      unwritten_ending_ = earlier.substr(0, at + closings_[0].size()).substr(shared.size());
  }
  if (closings_.empty() && !shared.empty())
    closings_.emplace_back(trimmed(shared).empty() ? shared : trimmed(shared));
  return true;
} catch (const InputError&) {
  return false;  // The template needs more than such a chat, and `render` will say so.
}

std::shared_ptr<const Tokenizer> with_chat_template(std::shared_ptr<const Tokenizer> tokenizer,
                                                    const std::string& name) {
  if (name.empty()) return tokenizer;
  if (!tokenizer) refuse("chat_template needs a model with a tokenizer");
  if (name.find("{{") != std::string::npos || name.find("{%") != std::string::npos)
    refuse("chat_template is the name of a file; save the template to one");
  TokenizerFiles files{.texts = tokenizer->files(), .place = "the tokenizer"};
  nlohmann::json config = nlohmann::json::parse(files.texts.at("tokenizer_config.json"));
  if (config.is_object()) config.erase("chat_template");
  files.texts["tokenizer_config.json"] = config.dump(2) + "\n";
  files.texts.erase("chat_template.jinja");
  if (name != "none") {
    const std::string& source = files.texts["chat_template.jinja"] =
        read_json_text(expand_home(name));
    if (trimmed(source).empty())
      refuse("{} is empty; for no template, set chat_template to none", name);
    const jinja::Template checked(source, name);
  }
  return Tokenizer::from(files);
}

}  // namespace backspool
