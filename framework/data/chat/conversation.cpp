#include "framework/data/chat/conversation.h"

#include <algorithm>
#include <array>
#include <map>

#include "framework/core/reporting.h"
#include "framework/data/text.h"

namespace backspool {
namespace {

constexpr std::array kListFields = {"messages", "conversations", "conversation"};

/// A record's fields, by their names in any letter case.
class RecordFields {
 public:
  RecordFields(const Json& record, DataFormat format) : record_(record), format_(format) {}

  Json operator[](const std::string& name) const {
    if (record_.has(name)) return record_[name];
    for (const auto& [own, value] : record_.members()) {
      if (lowered(own) == lowered(name)) return value;
    }
    return record_[name];
  }
  /// Whether it is there, and neither null nor an empty cell.
  bool has(const std::string& name) const {
    const Json field = (*this)[name];
    return !name.empty() && field && !(field.is_string() && field.string().empty());
  }

  bool is_table() const { return format_ == DataFormat::csv || format_ == DataFormat::tsv; }
  /// Whether it is a list, or a cell with a list of messages in JSON.
  bool has_messages(const std::string& name) const {
    const Json field = (*this)[name];
    return field.is_array() ||
           (is_table() && field.is_string() && field.string().starts_with("[{") &&
            field.string().find("\"role\"") != std::string::npos);
  }

  /// A list or an object, with its keys in their order. A table holds it as JSON in a string.
  jinja::Value structure(const std::string& name) const {
    const Json field = (*this)[name];
    if (field.is_string()) {
      Json::parse(field.string(), fmt::format("{}: {}", record_.place(), name));
      return jinja::Value::from_json(field.string());
    }
    const jinja::Value whole = jinja::Value::from_json(record_.source());
    for (const auto& [own, value] : whole.entries()) {
      // Parquet gives each object the keys of all the others, as nulls.
      if (lowered(own.string()) == lowered(name))
        return without_nulls(value, format_ == DataFormat::parquet ? INT32_MAX : 2);
    }
    return {};
  }

 private:
  static jinja::Value without_nulls(const jinja::Value& value, int depth) {
    if (depth > 0 && value.is(jinja::Kind::list)) {
      jinja::List items = value.items();
      for (jinja::Value& item : items) item = without_nulls(item, depth - 1);
      return items;
    }
    if (depth == 0 || !value.is(jinja::Kind::dict)) return value;
    jinja::Entries entries;
    for (const auto& [key, item] : value.entries()) {
      if (!item.is_null() || key == "content")
        entries.emplace_back(key, without_nulls(item, depth - 1));
    }
    return entries;
  }

  const Json& record_;
  DataFormat format_;
};

/// ShareGPT's names become the usual ones.
jinja::Value in_usual_spelling(const jinja::Value& message) {
  static const std::map<std::string, std::string> kRoles = {{"human", "user"},
                                                            {"gpt", "assistant"}};
  if (!message.is(jinja::Kind::dict) || message.find("role") != nullptr) return message;
  jinja::Entries entries = message.entries();
  for (auto& [key, value] : entries) {
    if (key == "from" && value.is(jinja::Kind::string) && kRoles.contains(value.string()))
      value = kRoles.at(value.string());
    key = key == "from" ? "role" : key == "value" ? "content" : key;
  }
  return entries;
}

void add_messages(const jinja::Value& list, bool has_replies, const std::string& place,
                  Conversation& to) {
  jinja::List messages = list.is(jinja::Kind::list) ? list.items() : jinja::List();
  for (jinja::Value& message : messages) message = in_usual_spelling(message);
  check_messages(messages, place);
  for (const jinja::Value& message : with_plain_content(std::move(messages), place)) {
    const jinja::Value* weight = message.find("weight");
    if (has_replies && *message.find("role") == "assistant" &&
        (weight == nullptr || weight->is_true()))
      to.replies.push_back(to.chat.messages.size());
    to.chat.messages.push_back(message);
  }
}

/// Alpaca's earlier turns, as pairs of texts.
void add_history(const RecordFields& fields, Conversation& to) {
  const jinja::Value history = fields.structure("history");
  const auto is_text = [](const jinja::Value& value) { return value.is(jinja::Kind::string); };
  const auto is_pair = [&](const jinja::Value& turn) {
    return turn.is(jinja::Kind::list) && turn.length() == 2 &&
           std::ranges::all_of(turn.items(), is_text);
  };
  if (!history.is(jinja::Kind::list) || !std::ranges::all_of(history.items(), is_pair))
    fields["history"].refuse_value("it must be a list of [question, answer] pairs");
  for (const jinja::Value& turn : history.items()) {
    to.chat.add("user", turn.items()[0].string());
    to.replies.push_back(to.chat.messages.size());
    to.chat.add("assistant", turn.items()[1].string());
  }
}

void add_turn(const RecordFields& fields, const std::string& prompt, const std::string& completion,
              const std::string& place, Conversation& to) {
  if (fields.has_messages(prompt)) {
    add_messages(fields.structure(prompt), false, place, to);
    if (fields.has_messages(completion))
      return add_messages(fields.structure(completion), true, place, to);
  } else {
    std::string asked = fields[prompt].string();
    if (lowered(prompt) == "instruction" && fields.has("input"))
      asked += "\n\n" + fields["input"].string();
    if (lowered(prompt) == "instruction" && fields.has("history")) add_history(fields, to);
    if (to.replies.empty()) to.pair = {asked, fields[completion].string()};
    to.chat.add("user", asked);
  }
  // An empty cell is a missing value.
  if (!fields.is_table() || fields.has(completion)) to.replies.push_back(to.chat.messages.size());
  to.chat.add("assistant", fields[completion].string());
}

void add_variables(const RecordFields& fields, Conversation& to) {
  if (fields.has("chat_template_kwargs")) {
    const jinja::Value others = fields.structure("chat_template_kwargs");
    if (!others.is(jinja::Kind::dict))
      fields["chat_template_kwargs"].refuse_value("it must be an object");
    to.chat.variables = others.entries();
  }
  if (fields.has("tools")) {
    const jinja::Value tools = fields.structure("tools");
    if (!tools.is(jinja::Kind::list)) fields["tools"].refuse_value("it must be a list");
    if (tools.is_true()) jinja::put(to.chat.variables, "tools", tools);
  }
  if (fields.has("system") && *to.chat.messages[0].find("role") != "system") {
    to.chat.add("system", fields["system"].string());
    std::rotate(to.chat.messages.begin(), to.chat.messages.end() - 1, to.chat.messages.end());
    for (size_t& reply : to.replies) ++reply;
  }
}

}  // namespace

std::optional<Conversation> Conversation::in(const Json& record, const DataRules& rules,
                                             DataFormat format) {
  if (!record.is_object()) return std::nullopt;
  const RecordFields fields(record, format);
  const std::string prompt = rules.prompt_field.empty() ? "prompt" : rules.prompt_field;
  const std::string completion =
      rules.completion_field.empty() ? "completion" : rules.completion_field;
  const bool is_named = (!rules.prompt_field.empty() || !rules.completion_field.empty()) &&
                        (fields.has(prompt) || fields.has(completion));
  const auto* const list =
      std::ranges::find_if(kListFields, [&](const char* name) { return fields.has(name); });
  // In a table of both kinds, a conversation has an empty cell for its text.
  const bool has_text = !rules.text_field.empty() && fields[rules.text_field];
  const bool lacks_text =
      fields.is_table() && !fields.has(rules.text_field) &&
      (list != kListFields.end() || fields.has(prompt) || fields.has("instruction"));
  if (!is_named && has_text && !lacks_text) return std::nullopt;

  Conversation found;
  const std::string place = record.place();
  if (!is_named && list != kListFields.end()) {
    add_messages(fields.structure(*list), true, place, found);
  } else if (is_named || (fields[prompt] && (fields[completion] || record.has(completion)))) {
    add_turn(fields, prompt, completion, place, found);
  } else if (fields["instruction"] && fields["output"]) {
    add_turn(fields, "instruction", "output", place, found);
  } else {
    return std::nullopt;
  }
  add_variables(fields, found);
  return found;
}

std::vector<std::string> Conversation::fields(const DataRules& rules) {
  return {rules.text_field,
          rules.prompt_field,
          rules.completion_field,
          "messages",
          "conversations",
          "conversation",
          "history",
          "prompt",
          "completion",
          "instruction",
          "input",
          "output",
          "system",
          "tools",
          "chat_template_kwargs"};
}

std::string Conversation::plain_text() const {
  std::string text;
  for (const jinja::Value& message : chat.messages) {
    for (const auto& [key, value] : message.entries()) text += to_text(value) + "\n";
  }
  return text;
}

}  // namespace backspool
