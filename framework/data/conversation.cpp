#include "framework/data/conversation.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

#include "framework/core/reporting.h"
#include "framework/data/listing.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

constexpr std::array kListFields = {"messages", "conversations", "conversation"};

/// A record's fields, by their names in any letter case. It remembers which were taken.
class RecordFields {
 public:
  RecordFields(const Json& record, DataFormat format) : record_(record), format_(format) {}

  Json operator[](const std::string& name) const { return record_.in_any_case(name); }
  /// Whether it is there, and neither null nor an empty cell.
  bool has(const std::string& name) const { return !name.empty() && is_filled((*this)[name]); }
  /// Whether it is there, even as null.
  bool names(const std::string& name) const {
    return std::ranges::any_of(record_.members(), [&](const auto& member) {
      return lowered(member.first) == lowered(name);
    });
  }

  bool is_table() const { return format_ == DataFormat::csv || format_ == DataFormat::tsv; }
  /// Whether it is a list, or a string with a list of messages in JSON.
  bool has_messages(const std::string& name) const {
    const Json field = (*this)[name];
    return field.is_array() || (field.is_string() && trimmed(field.string()).starts_with('[') &&
                                is_list_of_messages(json_within(field.string())));
  }

  std::string text(const std::string& name) {
    taken_.insert(lowered(name));
    return (*this)[name].string();
  }

  /// A list or an object, with its keys in their order. It may be stored as JSON in a string.
  jinja::Value structure(const std::string& name) {
    taken_.insert(lowered(name));
    const Json field = (*this)[name];
    if (field.is_string()) {
      Json::parse(field.string(), fmt::format("{}: {}", record_.place(), name));
      return jinja::Value::from_json(field.string());
    }
    const jinja::Value whole = jinja::Value::from_json(record_.source());
    for (const auto& [own, value] : whole.entries()) {
      if (lowered(own.string()) == lowered(name)) return without_nulls(value, 2);
    }
    return {};
  }

  std::vector<std::string> not_taken() const {
    std::vector<std::string> names;
    for (const auto& [name, value] : record_.members()) {
      if (!taken_.contains(lowered(name)) && is_filled(value)) names.emplace_back(name);
    }
    return names;
  }

 private:
  static bool is_filled(const Json& field) {
    return field && !(field.is_string() && field.string().empty()) &&
           !(field.is_array() && field.items().empty());
  }

  /// A table's export gives each object the keys of all the others, as nulls.
  static jinja::Value without_nulls(const jinja::Value& value, int depth) {
    if (depth > 0 && value.is(jinja::Kind::list)) {
      jinja::List items = value.items();
      for (jinja::Value& item : items) item = without_nulls(item, depth - 1);
      return items;
    }
    if (depth == 0 || !value.is(jinja::Kind::dict)) return value;
    jinja::Entries entries;
    for (const auto& [key, item] : value.entries()) {
      if (!item.is_null()) entries.emplace_back(key, without_nulls(item, depth - 1));
    }
    return entries;
  }

  const Json& record_;
  DataFormat format_;
  std::set<std::string> taken_;
};

/// Whether a message's marks ask for it to be learnt; nothing if it has none.
std::optional<bool> mark_of(const jinja::Value& message, const std::string& name) {
  for (const char* key : {"train_detail", "training_detail"}) {
    if (message.find(key) != nullptr)
      refuse("{} has {}, but a reply is learnt whole or not at all; remove it", name, key);
  }
  std::optional<bool> is_learnt;
  for (const char* key : {"weight", "train", "training", "loss_mask"}) {
    const jinja::Value* mark = message.find(key);
    if (mark == nullptr || mark->is_null()) continue;
    if (!mark->is_number() || (mark->real() != 0 && mark->real() != 1)) {
      refuse("{} has the {} {}, but a reply is learnt whole or not at all; make it 0 or 1", name,
             key, excerpt(to_text(*mark)));
    }
    is_learnt = is_learnt.value_or(true) && mark->is_true();
  }
  return is_learnt;
}

/// The parts of a content are joined, so their own marks must agree with what becomes of the whole.
void check_marks_of_parts(const jinja::Value& message, bool is_learnt, const std::string& name) {
  const jinja::Value* content = message.find("content");
  if (content == nullptr || !content->is(jinja::Kind::list)) return;
  for (const jinja::Value& part : content->items()) {
    if (part.is(jinja::Kind::dict) && mark_of(part, name).value_or(is_learnt) != is_learnt) {
      refuse("{} has a part with a mark of its own, but is learnt whole or not at all; remove it",
             name);
    }
  }
}

void add_messages(const jinja::Value& list, bool has_replies, const DataRules& rules,
                  const std::string& place, Conversation& to) {
  const jinja::Value given = in_usual_spelling(list);
  size_t number = 0;
  for (const jinja::Value& message : plain_messages(list, place)) {
    const std::string name = fmt::format("{}: message {}", place, ++number);
    const std::optional<bool> mark = mark_of(message, name);
    const bool counts_all = rules.train_on == "all";
    const bool is_reply = has_role(message, "assistant");
    const bool is_learnt = is_reply ? mark.value_or(has_replies || counts_all) : counts_all;
    // A list that was not joined is a tool's result, whose keys are no marks.
    if (message.find("content")->is(jinja::Kind::string))
      check_marks_of_parts(given.items()[number - 1], is_learnt, name);
    if (is_reply) {
      if (is_learnt) to.replies.push_back(to.chat.messages.size());
    } else if (mark.value_or(false) && !counts_all) {
      refuse("{} is marked to be learnt, but is no reply; remove its mark, or set train_on to all",
             name);
    }
    to.chat.messages.push_back(message);
  }
}

/// Alpaca's earlier turns, as pairs of texts.
void add_history(RecordFields& fields, Conversation& to) {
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

/// On a command line, commas separate them.
std::vector<std::string> prompt_names(const DataRules& rules) {
  if (rules.prompt_fields.empty()) return {"prompt"};
  std::vector<std::string> names;
  for (const std::string& list : rules.prompt_fields) {
    for (size_t at = 0, end = 0; at <= list.size(); at = end + 1) {
      end = std::min(list.find(',', at), list.size());
      names.emplace_back(trimmed(std::string_view(list).substr(at, end - at)));
    }
  }
  return names;
}

/// The fields that have a value, with blank lines between them.
std::string joined_fields(RecordFields& fields, const std::vector<std::string>& names) {
  if (std::ranges::none_of(names, [&](const std::string& name) { return fields.has(name); }))
    return fields.text(names[0]);
  std::vector<std::string> texts;
  for (const std::string& name : names) {
    if (fields.has(name)) texts.push_back(fields.text(name));
  }
  return fmt::to_string(fmt::join(texts, "\n\n"));
}

void add_turn(RecordFields& fields, std::vector<std::string> prompt, const std::string& completion,
              const DataRules& rules, const std::string& place, Conversation& to) {
  const bool has_text_reply = !fields.has_messages(completion);
  if (prompt.size() == 1 && fields.has_messages(prompt[0])) {
    add_messages(fields.structure(prompt[0]), false, rules, place, to);
  } else {
    const bool is_alpaca = lowered(prompt[0]) == "instruction";
    if (is_alpaca && prompt.size() == 1 && lowered(completion) != "input")
      prompt.emplace_back("input");
    if (is_alpaca && fields.has("history")) add_history(fields, to);
    const std::string asked = joined_fields(fields, prompt);
    // Without a template, a completion that holds JSON is a text like any other.
    if (to.replies.empty() && !fields[completion].is_array())
      to.pair = {asked, fields.text(completion)};
    to.chat.add("user", asked);
  }
  if (!has_text_reply) return add_messages(fields.structure(completion), true, rules, place, to);
  // An empty cell is a missing value.
  if (!fields.is_table() || fields.has(completion)) to.replies.push_back(to.chat.messages.size());
  to.chat.add("assistant", fields.text(completion));
}

/// A conversation beats a `text` beside it, which is mostly the same under some other template.
bool is_document(const RecordFields& fields, const DataRules& rules) {
  if (rules.text_field.empty() || !fields[rules.text_field]) return false;
  const bool has_list = std::ranges::any_of(
      kListFields, [&](const char* name) { return fields.has(name) && fields.has_messages(name); });
  // In a table of both kinds, a conversation has an empty cell for its text.
  if (fields.is_table() && !fields.has(rules.text_field))
    return !has_list && !fields.has("prompt") && !fields.has("instruction");
  if (rules.prefers_text || lowered(rules.text_field) != "text") return true;
  return !has_list && !(fields.has("prompt") && fields.has("completion")) &&
         !(fields.has("instruction") && fields.has("output"));
}

void add_variables(RecordFields& fields, Conversation& to) {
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
  if (fields.has("system") && !has_role(to.chat.messages[0], "system")) {
    to.chat.add("system", fields.text("system"));
    std::rotate(to.chat.messages.begin(), to.chat.messages.end() - 1, to.chat.messages.end());
    for (size_t& reply : to.replies) ++reply;
  }
}

}  // namespace

bool is_list_of_messages(const jinja::Value& value) {
  static const std::set<std::string> kRoles = {"system", "developer",     "user",       "assistant",
                                               "tool",   "function_call", "observation"};
  const jinja::Value list = in_usual_spelling(value);
  return list.is(jinja::Kind::list) && list.is_true() &&
         std::ranges::all_of(list.items(), [](const jinja::Value& item) {
           const jinja::Value* role = item.is(jinja::Kind::dict) ? item.find("role") : nullptr;
           return role != nullptr && kRoles.contains(to_text(*role)) &&
                  (item.find("content") != nullptr || item.find("tool_calls") != nullptr);
         });
}

std::optional<Conversation> Conversation::in(const Json& record, const DataRules& rules,
                                             DataFormat format) {
  if (!record.is_object()) return std::nullopt;
  RecordFields fields(record, format);
  const auto has = [&](const std::string& name) { return fields.has(name); };
  const bool has_exact_name = rules.prompt_fields.size() == 1 && record.has(rules.prompt_fields[0]);
  const auto prompt = has_exact_name ? rules.prompt_fields : prompt_names(rules);
  const std::string completion =
      rules.completion_field.empty() ? "completion" : rules.completion_field;
  const bool is_named = (!rules.prompt_fields.empty() || !rules.completion_field.empty()) &&
                        (std::ranges::any_of(prompt, has) || has(completion));
  if (!is_named && is_document(fields, rules)) return std::nullopt;

  Conversation found;
  const std::string place = record.place();
  const auto* list = std::ranges::find_if(kListFields, has);
  const bool has_pair = fields[prompt[0]] && fields.names(completion);
  if (list == kListFields.end() && !has_pair)  // An empty one is refused as such.
    list = std::ranges::find_if(kListFields,
                                [&](const char* name) { return fields[name].is_array(); });
  if (!is_named && list != kListFields.end()) {
    add_messages(fields.structure(*list), true, rules, place, found);
  } else if (is_named || has_pair) {
    add_turn(fields, prompt, completion, rules, place, found);
  } else if (fields.names("instruction") && fields.names("output")) {
    add_turn(fields, {"instruction"}, "output", rules, place, found);
  } else if (rules.prompt_fields.empty() && (has("instruction") || has("output"))) {
    refuse(
        "{}: the record has no {}; add it, or set prompt_field and completion_field to what it "
        "has: {}",
        place, has("output") ? "instruction" : "output", some_of(fields.not_taken()));
  } else {
    return std::nullopt;
  }
  add_variables(fields, found);
  found.unused = fields.not_taken();
  return found;
}

std::vector<std::string> Conversation::fields(const DataRules& rules) {
  std::vector<std::string> names = {"history",     "prompt", "completion",
                                    "instruction", "input",  "output",
                                    "system",      "tools",  "chat_template_kwargs"};
  names.insert(names.end(), kListFields.begin(), kListFields.end());
  names.insert(names.end(), rules.prompt_fields.begin(), rules.prompt_fields.end());
  std::ranges::copy(prompt_names(rules), std::back_inserter(names));
  names.insert(names.end(), {rules.text_field, rules.completion_field});
  return names;
}

std::string Conversation::plain_text() const {
  std::string text;
  for (const jinja::Value& message : chat.messages) {
    for (const auto& [key, value] : message.entries()) text += to_text(value) + "\n";
  }
  return text;
}

}  // namespace backspool
