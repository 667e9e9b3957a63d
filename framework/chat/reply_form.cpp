#include "framework/chat/reply_form.h"

#include <algorithm>

#include "framework/chat/call_arguments.h"
#include "framework/chat/chat_template.h"
#include "framework/chat/reply_parser.h"
#include "framework/core/error.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

constexpr std::string_view kProbeAsked = "Qz7asked", kProbeSaid = "Qz7said",
                           kProbeThought = "Qz7thought";
constexpr std::array<std::string_view, 2> kProbeNames = {"Qz7first", "Qz7second"},
                                          kProbeIds = {"Qz7idaaaa", "Qz7idbbbb"};
/// The keys are out of order, to see whether the template sorts them.
constexpr std::string_view kProbeArguments = R"({"Qz7c": "Qz7x", "Qz7b": 7177, "Qz7a": "Qz7x"})";
constexpr std::string_view kProbeParameters = R"({"type": "object", "required": [], "properties": {
    "Qz7c": {"type": "string", "description": "C."}, "Qz7b": {"type": "integer", "description": "B."},
    "Qz7a": {"type": "string", "description": "A."}}})";

bool has_part(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

/// Removes the text through `word`, and returns what came before that. Throws if it is not there.
std::string text_until(std::string_view& text, std::string_view word) {
  const size_t at = text.find(word);
  if (at == std::string_view::npos) refuse("the template leaves out {}", word);
  std::string before(text.substr(0, at));
  text.remove_prefix(at + word.size());
  return before;
}

std::string without_blanks(std::string text) {
  std::erase_if(text, is_blank_character);
  return text;
}

/// With `kAnyId` for the probe's ids, and for the calls' numbers.
std::string with_any_id(std::string marker) {
  for (const std::string_view id : kProbeIds) marker = replaced(marker, id, {&kAnyId, 1});
  for (size_t i = 0; i < marker.size(); ++i) {
    const bool stands_alone = (i == 0 || !is_name_character(marker[i - 1])) &&
                              (i + 1 == marker.size() || !is_name_character(marker[i + 1]));
    if (stands_alone && (marker[i] == '0' || marker[i] == '1')) marker[i] = kAnyId;
  }
  return marker;
}

class FormProber {
 public:
  FormProber(const ChatTemplate& format, const Tokenizer& tokenizer, ReplyForm& form)
      : format_(format), tokenizer_(tokenizer), form_(form) {}

  void run() {
    for (const char* name : kThinkingSwitches) variables_.emplace_back(name, true);
    jinja::List tools;
    for (const std::string_view name : kProbeNames) {
      tools.push_back(jinja::Value::from_json(fmt::format(
          R"({{"type": "function", "function": {{"name": "{}", "description": "A tool.", )"
          R"("parameters": {}}}}})",
          name, kProbeParameters)));
    }
    variables_.emplace_back("tools", tools);
    attempt([&] { form_.shows_tools = has_part(whole({}), kProbeNames[0]); });
    if (!form_.shows_tools) variables_.pop_back();
    attempt([&] { prompt_ = tail({}); });
    attempt([&] { find_reasoning(); });
    attempt([&] { find_text(); });
    if (form_.shows_tools && !attempt([&] { find_calls(); })) form_.calls.reset();
    if (form_.reasoning_open.empty() && !form_.calls) form_.text_open.clear();
  }

 private:
  /// Returns false if the template objects, or writes something else than was expected.
  static bool attempt(const std::function<void()>& probe) try {
    probe();
    return true;
  } catch (const InputError&) {
    return false;
  }

  static jinja::Value said() {
    return jinja::Entries{{"role", "assistant"}, {"content", kProbeSaid}};
  }
  static jinja::Value calling(size_t count, std::string_view arguments = kProbeArguments) {
    jinja::List calls;
    for (size_t i = 0; i < count; ++i) {
      const jinja::Entries function = {{"name", kProbeNames[i]},
                                       {"arguments", jinja::Value::from_json(arguments)}};
      calls.emplace_back(
          jinja::Entries{{"id", kProbeIds[i]}, {"type", "function"}, {"function", function}});
    }
    return jinja::Entries{{"role", "assistant"}, {"content", ""}, {"tool_calls", calls}};
  }

  /// Without a reply, the prompt for one.
  std::string whole(const std::optional<jinja::Value>& reply) const {
    Chat chat{.variables = variables_, .add_generation_prompt = !reply};
    chat.add("user", kProbeAsked);
    if (reply) chat.messages.push_back(format_.habits().suited(*reply));
    return format_.render(chat).text;
  }
  std::string tail(const std::optional<jinja::Value>& reply) const {
    const std::string text = whole(reply);
    std::string_view rest = text;
    text_until(rest, kProbeAsked);
    return std::string(rest);
  }
  /// What the model itself would have written, past any reasoning.
  std::string written(const jinja::Value& reply) const {
    const std::string text = tail(reply);
    size_t start = std::ranges::mismatch(prompt_, text).in2 - text.begin();
    for (const std::string_view tag : tags_in(text)) {
      const size_t at = tag.data() - text.data();
      if (at < start && start < at + tag.size()) start = at;
    }
    std::string_view rest = std::string_view(text).substr(start);
    // The prompt may have a turn more, before the reply's header.
    if (const auto tags = tags_in(prompt_); !tags.empty() && start < prompt_.size())
      take_marker(rest, tags.back());
    const std::string_view close = head_of(form_.reasoning_close);
    if (!close.empty() && has_part(rest.substr(0, rest.find("Qz7")), close))
      text_until(rest, close);
    return std::string(rest);
  }

  void find_reasoning() {
    const std::string& field = format_.habits().reasoning_field;
    for (const bool has_calls : {false, true}) {
      if (field.empty() || !form_.reasoning_open.empty()) break;
      attempt([&] {
        const std::string text =
            tail(with_field(has_calls ? calling(1) : said(), field, kProbeThought));
        std::string_view rest = text;
        const std::string start = text_until(rest, kProbeThought);
        const std::string close =
            has_calls ? std::string(head_of(rest)) : text_until(rest, kProbeSaid);
        const std::string open = opening(start);
        if (trimmed(open).empty() || trimmed(close).empty()) return;
        form_.reasoning_open = open.substr(0, open.find_last_not_of(" \n") + 1);
        form_.reasoning_close = trimmed(close);
        form_.reasoning_gap = final_line_ends(close);
      });
    }
    // Some templates only remove reasoning from earlier replies, or ask for it in words.
    for (const auto& [open, close] :
         {std::pair(kThinkOpen, kThinkClose), {"[THINK]", "[/THINK]"}}) {
      if (!form_.reasoning_open.empty() || !format_.mentions(close)) continue;
      form_.reasoning_open = open;
      form_.reasoning_close = close;
      form_.reasoning_gap = close == kThinkClose ? 2 : 0;
    }
  }

  /// From all that comes before the reasoning. Either the prompt or the reply may write it.
  std::string opening(const std::string& start) const {
    const auto [in_prompt, in_reply] = std::ranges::mismatch(prompt_, start);
    std::string prompts(in_prompt, prompt_.end()), replys(in_reply, start.end());
    if (prompts.empty() && !trimmed(replys).empty()) return replys;
    if (replys.empty() && !trimmed(prompts).empty() && tags_in(prompts).empty()) return prompts;
    const std::vector<std::string_view> tags = tags_in(start);
    return tags.empty() ? "" : start.substr(tags.back().data() - start.data());
  }

  void find_text() {
    const std::string text = written(said());
    std::string_view rest = text;
    const std::string open(trimmed(text_until(rest, kProbeSaid)));
    ending_ = rest;
    if (open.empty()) return;
    form_.text_open = {text.substr(text.find(open), text.find(kProbeSaid) - text.find(open))};
    form_.reasoning_gap = 0;  // Any is before that marker.
    std::string& close = form_.reasoning_close;
    if (close.size() > open.size() && close.ends_with(open))
      close = std::string(trimmed(close.substr(0, close.size() - open.size())));
  }

  void find_calls() {
    CallForm& calls = form_.calls.emplace();
    const std::string one = written(calling(1));
    std::string_view rest = one;
    calls.before = {with_any_id(text_until(rest, kProbeNames[0]))};
    const size_t length = find_arguments(rest, calls);
    calls.after = with_any_id(without_ending(std::string(rest.substr(length))));
    std::string two;
    attempt([&] {
      const std::string text = written(calling(2));
      rest = text;
      text_until(rest, kProbeNames[0]);
      rest.remove_prefix(std::min(length, rest.size()));
      calls.between = with_any_id(text_until(rest, kProbeNames[1]));
      two = text;
    });
    find_stop_token(calls);
    calls.is_list = calls.between &&
                    without_blanks(*calls.between) != without_blanks(calls.after + calls.before[0]);
    find_object(one, calls);
    add_other_spellings(calls);
    for (const std::string& closing : format_.habits().closings) {
      if (!trimmed(closing).empty() && !trimmed(ending_).empty() &&
          has_part(calls.before[0], closing))
        refuse("the reply ends before its call");
    }
    check_reading(one, 1);
    if (calls.between) check_reading(two, 2);
  }

  /// `text` follows a call's name. Returns where its arguments end.
  static size_t find_arguments(std::string_view text, CallForm& calls) {
    calls.sorts_keys = text.find("Qz7a") < text.find("Qz7c");
    const std::string_view first = calls.sorts_keys ? "Qz7a" : "Qz7c";
    std::string_view rest = text;
    const std::string start = text_until(rest, first), to_value = text_until(rest, "Qz7x");
    if (const size_t brace = start.rfind('{'); brace != std::string::npos) {
      if (start.find('"', brace) == std::string::npos) {
        calls.arguments = CallForm::Arguments::quoted;
        calls.quote = trimmed(std::string_view(to_value).substr(to_value.find(':') + 1));
      }
      calls.middle = {with_any_id(start.substr(0, brace))};
      rest = text.substr(brace);
      jinja::Value arguments;
      if (take_object(rest, calls.quote, arguments) != Found::yes) refuse("no arguments");
      return text.size() - rest.size();
    }
    calls.arguments = CallForm::Arguments::tagged;
    calls.key_close_of_string = to_value;
    const std::string to_key = text_until(rest, "Qz7b");
    calls.key_close = text_until(rest, "7177");
    text_until(rest, "Qz7x");
    const std::string shared(to_key.begin(), std::ranges::mismatch(to_key, rest).in1);
    calls.value_close = shared.substr(0, shared.rfind('>') + 1);
    calls.key_open = to_key.substr(calls.value_close.size());
    if (calls.value_close.empty() || trimmed(calls.key_open).empty() ||
        !start.ends_with(calls.key_open) || trimmed(calls.key_close).empty())
      refuse("no markers stand around an argument");
    calls.middle = {with_any_id(start.substr(0, start.size() - calls.key_open.size()))};
    return text.size() - rest.size() + calls.value_close.size();
  }

  std::string without_ending(std::string text) const {
    for (const std::string_view tag : tags_in(ending_)) text = text.substr(0, text.find(tag));
    if (tags_in(ending_).empty() && text.ends_with(ending_))
      text.resize(text.size() - ending_.size());
    return text.substr(0, text.find_last_not_of(" \n") + 1);
  }

  void find_stop_token(CallForm& calls) const {
    const std::vector<std::string_view> endings = tags_in(ending_), tags = tags_in(calls.after);
    if (endings.empty() || tags.empty() || has_part(written(calling(1)), endings[0]) ||
        !calls.after.ends_with(tags.back()) || has_part(calls.between.value_or(""), tags.back()))
      return;
    calls.stop_token = tokenizer_.added_token(tags.back());
    if (calls.stop_token >= 0) calls.after.resize(calls.after.size() - tags.back().size());
  }

  static void find_object(std::string_view one, CallForm& calls) {
    const size_t brace = one.rfind('{', one.find(kProbeNames[0]));
    if (calls.arguments != CallForm::Arguments::json || brace == std::string_view::npos) return;
    std::string_view rest = one.substr(brace);
    jinja::Value call;
    if (take_object(rest, "", call) != Found::yes) return;
    CallForm::Object object;
    for (const auto& [key, value] : call.entries()) {
      if (value == kProbeNames[0]) object.name_key = key.string();
      if (value.is(jinja::Kind::dict)) object.arguments_key = key.string();
    }
    if (object.name_key.empty()) return;
    object.before = calls.before[0].substr(0, calls.before[0].rfind('{'));
    object.after = calls.after.substr(calls.after.find('}') + 1);
    std::string between = calls.between.value_or("}{");
    between = between.substr(0, between.rfind('{'));
    object.between = between.substr(between.find('}') + 1);
    calls.object = object;
  }

  void add_other_spellings(CallForm& calls) {
    if (calls.object) return;
    const std::string before = calls.before[0], middle = calls.middle[0];
    const std::vector<std::string_view> tags = tags_in(middle);
    if (calls.is_bare() && calls.between) calls.before.push_back(*calls.between);
    if (tags.size() != 2 || !middle.starts_with(tags[0])) return;
    // A model may leave out the id, which only its client knows.
    if (middle[tags[0].size()] == kAnyId) calls.middle.emplace_back(tags[1]);
    // A header that names a channel and a recipient may do so in either order.
    if (form_.text_open.empty() || !form_.text_open[0].starts_with(tags[0])) return;
    const std::string channel = middle.substr(0, std::min(middle.find(' '), middle.find(tags[1])));
    calls.before.push_back(channel + before);
    calls.middle.push_back(middle.substr(channel.size()));
    calls.middle.emplace_back(tags[1]);
    calls.middle.push_back(channel + std::string(tags[1]));
    form_.text_open.push_back(channel + std::string(tags[1]));
    form_.has_channels = !form_.reasoning_close.empty();
  }

  void check_reading(std::string text, size_t count) const {
    text = without_ending(text);
    if (form_.calls->stop_token >= 0)
      text = text.substr(0, text.rfind(tokenizer_.bytes_of(form_.calls->stop_token)));
    ReplyRules rules{.form = std::make_shared<ReplyForm>(form_)};
    for (const std::string_view name : kProbeNames)
      rules.tools.push_back({std::string(name), std::string(kProbeParameters)});
    ReplyParser parser(std::make_shared<ReplyRules>(rules));
    const ReplyParts parts = parser.add(text, true);
    const auto is_right = [&](const ParsedCall& call) {
      return jinja::Value::from_json(call.arguments) == jinja::Value::from_json(kProbeArguments) &&
             call.name == kProbeNames[call.index];
    };
    if (!parts.text.empty() || parts.calls.size() != count ||
        !std::ranges::all_of(parts.calls, is_right))
      refuse("the call does not read back");
  }

  const ChatTemplate& format_;
  const Tokenizer& tokenizer_;
  ReplyForm& form_;
  jinja::Entries variables_;
  std::string prompt_, ending_;  ///< What follows the user's message, and a reply's text.
};

}  // namespace

bool CallForm::is_bare() const {
  return (object ? object->before : before[0]).find_first_not_of(" \n[{\"") == std::string::npos;
}

ReplyForm::ReplyForm(const ChatTemplate& format, const Tokenizer& tokenizer) {
  FormProber(format, tokenizer, *this).run();
}

}  // namespace backspool
