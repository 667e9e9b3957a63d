#include "framework/chat/arrangement.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <span>

#include "framework/chat/messages.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

/// Empty unless the object has a string there.
std::string text_field(const jinja::Value& object, const jinja::Value& key) {
  const jinja::Value* value = object.is(jinja::Kind::dict) ? object.find(key) : nullptr;
  return value != nullptr && value->is(jinja::Kind::string) ? value->string() : "";
}

void add_paragraph(std::string& text, const std::string& more) {
  if (!trimmed(more).empty()) text += (text.empty() ? "" : "\n\n") + more;
}

jinja::List with_one_system_turn(jinja::List messages) {
  const auto is_system = [](const jinja::Value& message) {
    return has_role(message, "system") || has_role(message, "developer");
  };
  if (std::ranges::none_of(std::span(messages).subspan(1), is_system)) return messages;
  std::string text;
  for (const jinja::Value& message : messages) {
    if (is_system(message)) add_paragraph(text, text_field(message, "content"));
  }
  std::erase_if(messages, is_system);
  messages.insert(messages.begin(), jinja::Entries{{"role", "system"}, {"content", text}});
  return messages;
}

jinja::List with_system_in_last_question(jinja::List messages) {
  const auto question = std::find_if(messages.rbegin(), messages.rend(),
                                     [](auto& message) { return has_role(message, "user"); });
  if (question == messages.rend() || !has_role(messages[0], "system")) return messages;
  *question =
      with_field(*question, "content",
                 text_field(messages[0], "content") + "\n\n" + text_field(*question, "content"));
  messages.erase(messages.begin());
  return messages;
}

struct CallAndResult {
  jinja::Value call;
  std::string name;
  jinja::Value result;  ///< Undefined if it has none.
};

class LoopArranger {
 public:
  explicit LoopArranger(const TemplateHabits& habits) : habits_(habits) {}

  jinja::List run(std::span<const jinja::Value> rest) {
    while (!rest.empty()) {
      const jinja::Value& message = rest.front();
      rest = rest.subspan(1);
      if (message.find("tool_calls") == nullptr) {
        arranged_.push_back(message);
        continue;
      }
      const auto end = std::ranges::find_if(rest, [](auto& m) { return !has_role(m, "tool"); });
      add_step(message, {rest.begin(), end});
      rest = {end, rest.end()};
    }
    return std::move(arranged_);
  }

 private:
  /// Some templates print a function whole, so it has only what the model wrote, in that order.
  static CallAndResult exchange_of(const jinja::Value& call) {
    CallAndResult exchange;
    exchange.call = with_function(call, [&](const jinja::Value& function) -> jinja::Value {
      exchange.name = text_field(function, "name");
      if (call.find("function") == nullptr) return function;
      const jinja::Value* given = function.find("arguments");
      return jinja::Entries{{"name", exchange.name},
                            {"arguments", given && !given->is_null() ? *given : jinja::Entries()}};
    });
    return exchange;
  }

  /// A result belongs to the call with its id, or without one to the next with its name, or else
  /// to the next. Returns those that belong to none.
  static jinja::List pair_up(std::vector<CallAndResult>& exchanges, const jinja::List& results) {
    std::multimap<std::string, CallAndResult*> open;
    for (CallAndResult& exchange : exchanges) {
      for (const std::string& key :
           {"id " + text_field(exchange.call, "id"), "name " + exchange.name, std::string()})
        open.emplace(key, &exchange);
    }
    const auto give = [&](const std::string& key, const jinja::Value& result) {
      for (auto next = open.lower_bound(key); next != open.end() && next->first == key;
           next = open.erase(next)) {
        if (!next->second->result.is_null()) continue;
        next->second->result = result;
        return true;
      }
      return false;
    };
    jinja::List strays;
    for (const jinja::Value& result : results) {
      const std::string id = text_field(result, "tool_call_id");
      if (id.empty() ? !give("name " + text_field(result, "name"), result) && !give("", result)
                     : !give("id " + id, result) && !give("id ", result))
        strays.push_back(result);
    }
    return strays;
  }

  /// It depends only on what came before, so a longer chat keeps its cached start.
  std::string id_for(const CallAndResult& exchange, size_t place) {
    if (!habits_.id_form.empty()) {
      return replaced(replaced(habits_.id_form, "{place}", std::to_string(place)), "{name}",
                      exchange.name);
    }
    std::string id = text_field(exchange.call, "id");
    while (id.empty() || (habits_.wants_short_ids && id.size() != 9) || !ids_.insert(id).second)
      id = fmt::format("id{:07}", made_ids_++);
    return id;
  }

  void add_step(jinja::Value reply, const jinja::List& results) {
    std::vector<CallAndResult> exchanges;
    for (const jinja::Value& call : reply.find("tool_calls")->items())
      exchanges.push_back(exchange_of(call));
    const jinja::List strays = pair_up(exchanges, results);
    if (habits_.wants_text_as_reasoning && !results.empty()) {
      std::string thought = text_field(reply, habits_.reasoning_field);
      add_paragraph(thought, text_field(reply, "content"));
      if (!thought.empty()) reply = with_field(reply, habits_.reasoning_field, thought);
      reply = with_field(reply, "content", "");
    }
    const size_t count = habits_.wants_one_call ? 1 : exchanges.size();
    for (size_t first = 0; first < exchanges.size(); first += count) {
      add_reply(reply, std::span(exchanges).subspan(first, count));
      reply = jinja::Entries{{"role", "assistant"}, {"content", ""}};
    }
    arranged_.insert(arranged_.end(), strays.begin(), strays.end());
  }

  void add_reply(jinja::Value reply, std::span<const CallAndResult> exchanges) {
    jinja::List calls, results;
    for (const CallAndResult& exchange : exchanges) {
      const auto& [call, name, result] = exchange;
      const std::string id = id_for(exchange, calls.size());
      calls.push_back(call.is(jinja::Kind::dict) ? with_field(call, "id", id) : call);
      if (result.is_null()) continue;
      results.push_back(habits_.wants_results_in_reply
                            ? jinja::Entries{{"name", name}, {"response", *result.find("content")}}
                            : with_field(with_field(result, "tool_call_id", id), "name", name));
    }
    if (habits_.wants_results_in_reply && !results.empty())
      reply = with_field(reply, "tool_responses", std::exchange(results, {}));
    arranged_.push_back(habits_.suited(with_field(reply, "tool_calls", calls)));
    arranged_.insert(arranged_.end(), results.begin(), results.end());
  }

  const TemplateHabits& habits_;
  jinja::List arranged_;
  std::set<std::string> ids_;
  int64_t made_ids_ = 0;
};

jinja::Value with_default(const jinja::Value& object, const char* key, jinja::Value value) {
  if (!object.is(jinja::Kind::dict)) return object;
  const jinja::Value* own = object.find(key);
  return own != nullptr && !own->is_null() ? object : with_field(object, key, std::move(value));
}

}  // namespace

jinja::List arranged_messages(jinja::List messages, const TemplateHabits& habits) {
  if (habits.wants_one_system) messages = with_one_system_turn(std::move(messages));
  if (habits.drops_system_in_loops && has_role(messages.back(), "tool"))
    messages = with_system_in_last_question(std::move(messages));
  return LoopArranger(habits).run(messages);
}

jinja::Value arranged_tools(const jinja::Value& tools, const TemplateHabits& habits) {
  if (!habits.wants_whole_tools || !tools.is(jinja::Kind::list)) return tools;
  jinja::List whole = tools.items();
  for (jinja::Value& tool : whole) {
    tool = with_function(tool, [](const jinja::Value& given) {
      const jinja::Value function = with_default(with_default(given, "description", ""),
                                                 "parameters", jinja::Entries{{"type", "object"}});
      return with_field(function, "parameters",
                        with_default(*function.find("parameters"), "properties", jinja::Entries()));
    });
  }
  return whole;
}

}  // namespace backspool
