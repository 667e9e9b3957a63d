// Each part gets numbered tags, and the tagged chat is rendered. A part is dropped if a tag of it
// is missing. That holds however the template trims or escapes the text around them.
#include "framework/data/dropped_parts.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "framework/io/text.h"

namespace backspool {
namespace {

constexpr size_t kNoMessage = SIZE_MAX;

struct ChatPart {
  size_t message = kNoMessage;
  std::string field;  ///< Or `kThinkOpen`, for reasoning within the content.

  bool operator==(const ChatPart&) const = default;
};

class TaggedChat {
 public:
  explicit TaggedChat(Chat chat) : chat_(std::move(chat)) {
    for (size_t i = 0; i < chat_.messages.size(); ++i) tag_message(i);
    const jinja::Value* given = jinja::find(chat_.variables, "tools");
    if (given == nullptr || !given->is(jinja::Kind::list)) return;
    jinja::List tools = given->items();
    for (jinja::Value& tool : tools) {
      tool = with_function(tool, [&](const jinja::Value& function) {
        return tagged(function, "name", {kNoMessage, "tools"});
      });
    }
    jinja::put(chat_.variables, "tools", tools);
  }

  /// Those that are dropped when only the first `messages` are rendered, in order.
  std::vector<ChatPart> dropped(const ChatTemplate& format, size_t messages) const try {
    Chat chat = chat_;
    chat.messages.resize(messages);
    const std::string text = format.render(chat).text;
    std::vector<bool> is_shown(parts_.size());
    for (size_t at = 0; (at = text.find(kTag, at)) != std::string::npos; ++at) {
      const std::string_view digits = std::string_view(text).substr(at + kTag.size(), 9);
      size_t tag = SIZE_MAX;
      std::from_chars(digits.begin(), digits.end(), tag);
      if (tag < is_shown.size()) is_shown[tag] = true;
    }
    std::vector<ChatPart> parts;
    for (size_t tag = 0; tag < parts_.size(); ++tag) {
      if (!is_shown[tag] && (parts.empty() || parts.back() != parts_[tag]))
        parts.push_back(parts_[tag]);
    }
    return parts;
  } catch (const InputError&) {  // If it objects to more than the tags, it will say so.
    return {};
  }

 private:
  static constexpr std::string_view kTag = "9051738";

  std::string new_tag(const ChatPart& part) {
    parts_.push_back(part);
    return fmt::format("{}{:09}", kTag, parts_.size() - 1);
  }

  /// At both ends, since a template may keep only one.
  std::string tagged(std::string_view text, const ChatPart& part) {
    if (trimmed(text).empty()) return std::string(text);
    std::string result = new_tag(part).append(text);
    return result.append(new_tag(part));
  }

  jinja::Value tagged(const jinja::Value& object, const char* key, const ChatPart& part) {
    const jinja::Value* value = object.find(key);
    if (value == nullptr || !value->is_true()) return object;
    if (value->is(jinja::Kind::string))
      return with_field(object, key, tagged(value->string(), part));
    return with_field(object, key, with_tag_within(*value, new_tag(part)));
  }

  static jinja::Value with_tag_within(const jinja::Value& value, const std::string& tag) {
    return value.is(jinja::Kind::dict) ? with_field(value, "tag", tag) : tag;
  }

  void tag_message(size_t i) {
    jinja::Value& message = chat_.messages[i];
    for (const char* field : kReasoningFields) message = tagged(message, field, {i, field});
    message = with_calls(message, [&](const jinja::Value& function) {
      return tagged(tagged(function, "name", {i, "tool_calls"}), "arguments", {i, "tool_calls"});
    });
    const std::string content = to_text(*message.find("content"));
    const size_t close = content.find(kThinkClose);
    if (!has_role(message, "assistant") || close == std::string::npos) {
      message = tagged(message, "content", {i, "content"});
      return;
    }
    const std::string_view text = content;
    const size_t open =
        trimmed(text).starts_with(kThinkOpen) ? text.find(kThinkOpen) + kThinkOpen.size() : 0;
    std::string result(text.substr(0, open));
    result += tagged(text.substr(open, close - open), {i, std::string(kThinkOpen)});
    result += kThinkClose;
    result += tagged(text.substr(close + kThinkClose.size()), {i, "content"});
    message = with_field(message, "content", result);
  }

  Chat chat_;
  std::vector<ChatPart> parts_;  ///< By tag.
};

class PartKeeper {
 public:
  PartKeeper(const ChatTemplate& format, Conversation& conversation,
             std::vector<std::string>& remarks)
      : format_(format),
        conversation_(conversation),
        messages_(conversation.chat.messages),
        remarks_(remarks) {}

  void run() {
    // Reasoning may move into the content, and then need a veil. The last round only checks.
    for (int cures_left = 2; put_back(cures_left > 0);) --cures_left;
    if (!reasoning_) return;
    std::string text = format_.render(conversation_.chat).text;
    std::erase_if(text, [](char c) { return c == ' ' || c == '\n'; });
    for (const std::string_view own : {kThinkOpen, kThinkClose}) {
      if (text.find(std::string(own).append(kThinkOpen)) != std::string::npos)
        refuse_part(*reasoning_);  // The template writes a block of its own there.
    }
  }

 private:
  /// Whether anything was dropped, and has been changed.
  bool put_back(bool may_cure) {
    const TaggedChat chat(conversation_.chat);
    std::vector<ChatPart> parts = chat.dropped(format_, messages_.size());
    if (parts.empty()) return false;
    size_t last_question = 0;
    for (size_t i = 0; i < messages_.size(); ++i) {
      if (has_role(messages_[i], "user")) last_question = i;
    }
    std::map<std::string, bool> is_shown_last;  // By kind, so that each costs one rendering.
    std::vector<std::string> lost;
    std::erase_if(parts, [&](const ChatPart& part) {
      if (part.message == kNoMessage || !has_role(messages_[part.message], "assistant"))
        return false;
      const bool has_calls = messages_[part.message].find("tool_calls") != nullptr;
      const auto [known, is_new] =
          is_shown_last.emplace(part.field + (has_calls ? "+" : ""), false);
      if (is_new)
        known->second = std::ranges::count(chat.dropped(format_, part.message + 1), part) == 0;
      const bool is_on_purpose = (known->second && part.message + 1 < messages_.size()) ||
                                 (is_reasoning_of_template(part) && part.message < last_question);
      if (is_on_purpose)
        lost.push_back(fmt::format("the chat template drops {} from an earlier turn", part.field));
      return is_on_purpose;
    });
    if (parts.empty()) remarks_.insert(remarks_.end(), lost.begin(), lost.end());
    // From the end, since a cure may remove a message.
    for (auto part = parts.rbegin(); part != parts.rend(); ++part) {
      if (!may_cure || !cure(*part)) refuse_part(*part);
    }
    return !parts.empty();
  }

  bool is_reasoning_of_template(const ChatPart& part) const {
    return part.field == kThinkOpen || part.field == format_.habits().reasoning_field;
  }

  bool cure(const ChatPart& part) {
    if (part.message == kNoMessage) return false;
    jinja::Value& message = messages_[part.message];
    if (has_role(message, "system")) return join_next_question(part.message);
    if (!has_role(message, "assistant") || part.field == "content" || part.field == "tool_calls")
      return false;
    const jinja::Value& given = *message.find("content");
    const std::string content = given.is_null() ? "" : given.string();
    const std::string& own_field = format_.habits().reasoning_field;
    if (part.field == kThinkOpen && !own_field.empty()) {
      const size_t close = content.find(kThinkClose);
      const std::string thought = replaced(content.substr(0, close), kThinkOpen, "");
      message = with_field(with_field(message, own_field, trimmed(thought)), "content",
                           trimmed(std::string_view(content).substr(close + kThinkClose.size())));
    } else if (part.field == kThinkOpen) {
      message = with_field(message, "content",
                           replaced(content, "think>", fmt::format("{}think>", kVeil)));
      reasoning_ = reasoning_.value_or(part);
    } else if (own_field.empty() && message.find(part.field)->is(jinja::Kind::string)) {
      const std::string_view thought = trimmed(message.find(part.field)->string());
      message =
          with_field(without_field(message, part.field), "content",
                     fmt::format("{}\n{}\n{}\n\n{}", kThinkOpen, thought, kThinkClose, content));
      reasoning_ = reasoning_.value_or(part);
    } else {
      return part.field == own_field && switch_thinking_on();
    }
    remarks_.push_back(fmt::format("the chat template drops {}, so it is put back {}", part.field,
                                   part.field == kThinkOpen ? "in the reply" : "within <think>"));
    return true;
  }

  /// Some templates write reasoning only if they are told to. A record's own choice stands.
  bool switch_thinking_on() {
    if (is_told_to_think_) return true;
    jinja::Entries& variables = conversation_.chat.variables;
    for (const char* name : kThinkingSwitches) {
      if (jinja::find(variables, name) != nullptr) return false;
    }
    for (const char* name : kThinkingSwitches) variables.emplace_back(name, true);
    remarks_.emplace_back("the chat template drops reasoning unless thinking is on, so it is set");
    is_told_to_think_ = true;
    return true;
  }

  bool join_next_question(size_t system) {
    if (system + 1 == messages_.size() || !has_role(messages_[system + 1], "user")) return false;
    jinja::Value& question = messages_[system + 1];
    question = with_field(
        question, "content",
        messages_[system].find("content")->string() + "\n\n" + question.find("content")->string());
    messages_.erase(messages_.begin() + static_cast<int64_t>(system));
    for (size_t& reply : conversation_.replies) reply -= reply > system ? 1 : 0;
    remarks_.emplace_back(
        "the chat template drops a system turn, so it is put before the user's next message");
    return true;
  }

  [[noreturn]] void refuse_part(const ChatPart& part) const {
    const std::string owner = part.message == kNoMessage
                                  ? ""
                                  : fmt::format(" of message {} ({})", part.message + 1,
                                                messages_[part.message].find("role")->string());
    refuse(
        "the chat template drops the {}{}, so the model would not see it; remove it from the data, "
        "or set chat_template to one that writes it",
        part.field, owner);
  }

  const ChatTemplate& format_;
  Conversation& conversation_;
  jinja::List& messages_;
  std::vector<std::string>& remarks_;
  bool is_told_to_think_ = false;
  std::optional<ChatPart> reasoning_;  ///< The first that was put into a content.
};

}  // namespace

void keep_every_part(const ChatTemplate& format, Conversation& conversation,
                     std::vector<std::string>& remarks) {
  PartKeeper(format, conversation, remarks).run();
}

}  // namespace backspool
