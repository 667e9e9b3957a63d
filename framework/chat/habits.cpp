#include "framework/chat/habits.h"

#include <algorithm>
#include <optional>

#include "framework/chat/arrangement.h"
#include "framework/chat/chat_template.h"
#include "framework/chat/jinja/printing.h"
#include "framework/core/error.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

constexpr std::string_view kAsked = "Qz7asked", kReply = "Qz7reply", kNext = "Qz7next",
                           kRule = "Qz7rule";

class TemplateProber {
 public:
  TemplateProber(const ChatTemplate& format, const Tokenizer& tokenizer, TemplateHabits& habits)
      : format_(format), tokenizer_(tokenizer), habits_(habits) {}

  void run() try {
    std::optional<std::string> one_turn = rendered({asked(), reply()});
    if (!one_turn) {  // Some templates must have tools.
      variables_ = {{"tools", jinja::List()}};
      one_turn = rendered({asked(), reply()});
    }
    const auto two_turns =
        one_turn ? rendered({asked(), reply(), message("user", kNext)}) : std::nullopt;
    if (!one_turn || !two_turns) return;  // It needs more than such a chat, and will say so.
    habits_.turns = *two_turns + rendered({message("system", kNext), asked()}).value_or("");
    find_closings(between(*one_turn, kReply, kNext), between(*two_turns, kReply, kNext));
    find_prompt(*one_turn);
    habits_.drops_developer = !shows(rendered({message("developer", kNext), asked()}), kNext);
    habits_.wants_one_system = !shows(
        rendered({message("system", kAsked), asked(), reply(), message("system", kNext), asked()}),
        kNext);
    if (format_.mentions("tool_calls")) find_form_of_calls();
    find_reasoning_field();
    if (format_.mentions("tool_calls")) find_form_of_loops();
  } catch (const InputError&) {  // The tokenizer lacks a character, and will say so.
    return;
  }

 private:
  static jinja::Value message(std::string_view role, std::string_view content) {
    return jinja::Entries{{"role", role}, {"content", content}};
  }
  static jinja::Value asked() { return message("user", kAsked); }
  static jinja::Value reply() { return message("assistant", kReply); }
  static jinja::Value call() {
    return jinja::Value::from_json(R"({"role": "assistant", "content": "", "tool_calls": [{
        "id": "a1b2c3d4e", "type": "function",
        "function": {"name": "tool", "arguments": {"key": "Qz7value"}}}]})");
  }
  static bool shows(const std::optional<std::string>& text, std::string_view part) {
    return text && text->find(part) != std::string::npos;
  }
  /// Up to the end, if there is no `last`.
  static std::string between(std::string_view text, std::string_view first, std::string_view last) {
    const size_t at = text.find(first);
    if (at == std::string_view::npos) return "";
    text.remove_prefix(at + first.size());
    return std::string(text.substr(0, text.find(last)));
  }

  /// Nothing if the template objects.
  std::optional<std::string> rendered(jinja::List messages, bool has_prompt = false) const try {
    return format_.render({std::move(messages), variables_, has_prompt}).text;
  } catch (const InputError&) {
    return std::nullopt;
  }

  /// From what follows a reply when it is the `last` message, and when it is an `earlier` one.
  void find_closings(const std::string& last, const std::string& earlier) {
    std::vector<std::string>& closings = habits_.closings;
    const std::string shared(last.begin(), std::ranges::mismatch(last, earlier).in1);
    const int32_t eos = tokenizer_.eos();
    const bool shares_eos = eos >= 0 && shows(shared, tokenizer_.bytes_of(eos));
    for (const std::string& text : {last, earlier}) {
      const std::vector<int32_t> ids = tokenizer_.encode(text);
      const auto first = std::ranges::find_if(ids, [&](int32_t id) {
        const std::string_view piece = tokenizer_.bytes_of(id);
        return shares_eos ? id == eos
                          : tokenizer_.added_token(piece) == id && !trimmed(piece).empty();
      });
      if (first == ids.end()) continue;
      if (habits_.end_of_turn < 0) habits_.end_of_turn = *first;
      closings.emplace_back(tokenizer_.bytes_of(*first));
    }
    if (!closings.empty() && trimmed(last).empty()) {
      const size_t at = earlier.find(closings[0]);
      if (at != std::string::npos)
        habits_.unwritten_ending = earlier.substr(0, at + closings[0].size()).substr(shared.size());
    }
    if (closings.empty() && !shared.empty())
      closings.emplace_back(trimmed(shared).empty() ? shared : trimmed(shared));
    habits_.reply_ending = last + habits_.unwritten_ending;
    if (!closings.empty() && shows(habits_.reply_ending, closings[0]))
      habits_.reply_ending.resize(habits_.reply_ending.find(closings[0]) + closings[0].size());
  }

  void find_prompt(const std::string& one_turn) {
    const std::string prompt = rendered({asked()}, true).value_or("");
    std::string_view start = std::string_view(prompt).substr(0, prompt.find(kAsked));
    // The marker of a turn may also be the BOS, as SmolLM2's is.
    const std::string_view bos = tokenizer_.bytes_of(tokenizer_.bos());
    if (start.starts_with(bos) && !shows(between(one_turn, kAsked, kReply), bos)) habits_.bos = bos;
    start = trimmed(start.substr(habits_.bos.size()));
    habits_.first_marker = start.substr(0, start.find_first_of(" \n"));
    for (const ListedToken& listed : tokenizer_.added_tokens()) {
      if (start.starts_with(listed.token.text)) habits_.first_marker = listed.token.text;
    }
    // A prompt may go further than a finished reply's header, as with an opening <think>.
    const std::string closed = between(rendered({asked()}).value_or(""), kAsked, kReply);
    for (const std::string& text :
         {between(prompt, kAsked, kReply), between(one_turn, kAsked, kReply)}) {
      const bool has_header = text.starts_with(closed) && text.size() > closed.size();
      const std::string_view header =
          trimmed(std::string_view(text).substr(has_header ? closed.size() : 0));
      if (!header.empty()) habits_.reply_headers.emplace_back(header);
    }
  }

  /// An object that is printed as it is comes out as Python's, not as JSON.
  void find_form_of_calls() {
    variables_ = {{"tools", jinja::Value::from_json(R"([{"type": "function", "function": {
        "name": "tool", "description": "A tool.", "parameters": {"type": "object",
        "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}}}])")}};
    for (const bool as_text : {false, true}) {
      for (const bool as_null : {false, true}) {
        TemplateHabits trial;
        trial.wants_arguments_as_text = as_text;
        trial.wants_null_beside_calls = as_null;
        const auto text = rendered({asked(), trial.suited(call())});
        if (!shows(text, "Qz7value") || shows(text, "'key': 'Qz7value'")) continue;
        habits_.wants_arguments_as_text = as_text;
        habits_.wants_null_beside_calls = as_null;
        return;
      }
    }
  }

  /// Some templates read it only beside calls, or when they are told to think.
  void find_reasoning_field() {
    for (const char* name : kThinkingSwitches) variables_.emplace_back(name, true);
    for (const char* field : kReasoningFields) {
      if (!format_.mentions(field)) continue;
      for (const jinja::Value& last : {reply(), habits_.suited(call())}) {
        if (!shows(rendered({asked(), with_field(last, field, "Qz7thought")}), "Qz7thought"))
          continue;
        habits_.reasoning_field = field;
        return;
      }
    }
  }

  /// A reply that has `count` calls, and then their results, arranged by the habits so far.
  std::optional<std::string> rendered_loop(int count, std::string_view id,
                                           const jinja::Value& step = call()) const {
    jinja::List calls, messages = {message("system", kRule), asked(), {}};
    for (int i = 0; i < count; ++i) {
      const std::string own = fmt::format("{}{}", id, i);
      const jinja::Entries function = {{"name", fmt::format("Qz7name{}", i)},
                                       {"arguments", jinja::Entries{{"key", "a"}}}};
      calls.emplace_back(jinja::Entries{{"id", own}, {"type", "function"}, {"function", function}});
      messages.push_back(with_field(message("tool", kNext), "tool_call_id", own));
    }
    messages[2] = with_field(step, "tool_calls", calls);
    return rendered(arranged_messages(std::move(messages), habits_), true);
  }

  void find_form_of_loops() {
    constexpr std::string_view kId = "Qz7idabc";
    const auto plain = rendered_loop(1, kId);
    if (!plain || !shows(plain, "Qz7name0")) return;
    habits_.drops_system_in_loops = !shows(plain, kRule);
    habits_.wants_short_ids = !rendered_loop(1, "call_Qz7idabc");
    habits_.wants_one_call = !shows(rendered_loop(2, kId), "Qz7name1");
    const auto apart = rendered_loop(1, kId);
    habits_.wants_results_in_reply = true;  // On trial.
    const auto within = rendered_loop(1, kId);
    habits_.wants_results_in_reply = shows(within, kNext) && within != apart;
    if (const std::string& field = habits_.reasoning_field; !field.empty()) {
      const auto text = rendered_loop(1, kId, with_field(reply(), field, "Qz7thought"));
      habits_.wants_text_as_reasoning =
          !text || shows(text->substr(std::min(text->find(kNext), text->size())), kReply);
    }
    const size_t name = plain->find("Qz7name0"), start = plain->rfind('>', name) + 1;
    const std::string word = plain->substr(start, plain->find('<', name) - start);
    if (word.ends_with("Qz7name0:0") && shows(plain, kId))
      habits_.id_form = replaced(word, "Qz7name0:0", "{name}:{place}");
    jinja::put(variables_, "tools",
               jinja::Value::from_json(R"([{"type": "function", "function": {"name": "tool"}}])"));
    habits_.wants_whole_tools = !rendered({asked()}, true);
  }

  const ChatTemplate& format_;
  const Tokenizer& tokenizer_;
  TemplateHabits& habits_;
  jinja::Entries variables_;
};

}  // namespace

TemplateHabits::TemplateHabits(const ChatTemplate& format, const Tokenizer& tokenizer) {
  TemplateProber(format, tokenizer, *this).run();
}

jinja::Value TemplateHabits::suited(jinja::Value message) const {
  if (wants_arguments_as_text) {
    message = with_calls(message, [](const jinja::Value& function) {
      const jinja::Value* arguments = function.find("arguments");
      if (arguments == nullptr || arguments->is(jinja::Kind::string)) return function;
      return with_field(function, "arguments", jinja::to_json(*arguments));
    });
  }
  if (wants_null_beside_calls && message.find("tool_calls") != nullptr &&
      !message.find("content")->is_true())
    message = with_field(message, "content", jinja::Value::none());
  if (reasoning_field.empty()) return message;
  for (const char* field : kReasoningFields) {
    const jinja::Value *own = message.find(reasoning_field), *given = message.find(field);
    if (given != nullptr && given->is_true() && (own == nullptr || !own->is_true()))
      message = with_field(without_field(message, field), reasoning_field, *given);
  }
  return message;
}

}  // namespace backspool
