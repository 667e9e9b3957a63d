#include "framework/chat/reply_parser.h"

#include <algorithm>
#include <random>

#include "framework/chat/jinja/printing.h"
#include "framework/chat/messages.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

/// Mistral's templates take no other ids than nine letters and digits.
std::string random_call_id() {
  constexpr std::string_view kLetters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  thread_local std::mt19937_64 random(uint64_t{std::random_device()()} << 32 |
                                      std::random_device()());
  std::string id(9, ' ');
  for (char& letter : id) letter = kLetters[random() % kLetters.size()];
  return id;
}

size_t leading_blanks(std::string_view text) {
  return std::ranges::find_if_not(text, is_blank_character) - text.begin();
}

/// Moves a character, or a run of white space, from `rest` to `to`.
void move_first(std::string_view& rest, std::string& to) {
  const size_t count = std::max<size_t>(leading_blanks(rest), 1);
  to += rest.substr(0, count);
  rest.remove_prefix(count);
}

const Tool* tool_named(const ReplyRules& rules, std::string_view name) {
  const auto place = std::ranges::find(rules.tools, name, &Tool::name);
  return place == rules.tools.end() ? nullptr : &*place;
}

/// Models mix up the names of the member that has the arguments, and some write them as a string.
Found read_call_object(const jinja::Value& object, const CallForm& form, ParsedCall& call) {
  const jinja::Value* name = object.find(form.object->name_key);
  const jinja::Value* given = object.find(form.object->arguments_key);
  for (const char* key : {"arguments", "parameters"}) {
    if (given == nullptr) given = object.find(key);
  }
  if (name == nullptr || !name->is(jinja::Kind::string) || !name->is_true() ||
      (given == nullptr && (form.is_bare() || object.length() > 1)))
    return Found::no;
  const jinja::Value arguments = given == nullptr                 ? jinja::Entries()
                                 : given->is(jinja::Kind::string) ? json_within(given->string())
                                                                  : *given;
  if (!arguments.is(jinja::Kind::dict)) return Found::no;
  call = {.name = name->string(), .arguments = jinja::to_json(arguments)};
  return Found::yes;
}

}  // namespace

void ReplyParts::append(const ReplyParts& more) {
  reasoning += more.reasoning;
  text += more.text;
  calls.insert(calls.end(), more.calls.begin(), more.calls.end());
}

ReplyParser::ReplyParser(std::shared_ptr<const ReplyRules> rules) : rules_(std::move(rules)) {
  if (rules_ && rules_->reasoning == ReplyRules::Reasoning::is_open) stage_ = Stage::reasoning;
}

ReplyParts ReplyParser::add(std::string_view piece, bool is_last) {
  if (!rules_) return {.text = std::string(piece)};
  unread_ += piece;
  is_last_ = is_last;
  // An unfinished call is read again from its start, so a long one is looked at ever less often.
  if (!is_last && unread_.size() <= tried_ + tried_ / 256) return {};
  constexpr std::array kReaders = {&ReplyParser::read_start, &ReplyParser::read_reasoning,
                                   &ReplyParser::read_answer, &ReplyParser::read_text};
  ReplyParts parts;
  std::string_view rest = unread_;
  while (!rest.empty() && (this->*kReaders[static_cast<size_t>(stage_)])(rest, parts)) continue;
  unread_.erase(0, unread_.size() - rest.size());
  tried_ = unread_.size();
  return parts;
}

bool ReplyParser::read_start(std::string_view& rest, ReplyParts& /*parts*/) {
  const Found found = rules_->reasoning == ReplyRules::Reasoning::none
                          ? Found::no
                          : settled(take_marker(rest, rules_->form->reasoning_open));
  if (found != Found::not_yet) stage_ = found == Found::yes ? Stage::reasoning : Stage::answer;
  return found != Found::not_yet;
}

bool ReplyParser::read_reasoning(std::string_view& rest, ReplyParts& parts) {
  if (!has_reasoned_) rest.remove_prefix(leading_blanks(rest));
  if (rest.empty()) return false;
  Found found = settled(take_marker(rest, rules_->form->reasoning_close));
  if (found == Found::no && !rules_->closes_reasoning) found = take_final_calls(rest, parts);
  if (found == Found::no) {
    move_first(rest, parts.reasoning);
    has_reasoned_ = true;
  } else if (found == Found::yes) {
    stage_ = Stage::answer;
    open_gap(rules_->form->reasoning_gap);
  }
  return found != Found::not_yet;
}

Found ReplyParser::take_final_calls(std::string_view& rest, ReplyParts& parts) {
  std::string_view text = rest;
  ReplyParts last;
  Found found = take_calls(text, false, last);
  while (found == Found::yes && leading_blanks(text) < text.size())
    found = take_calls(text, false, last);
  if (found != Found::yes || !is_last_) {
    calls_ -= std::ssize(last.calls);
    return found == Found::no ? Found::no : Found::not_yet;
  }
  parts.append(last);
  rest.remove_prefix(rest.size());
  return Found::yes;
}

bool ReplyParser::skip_gap(std::string_view& rest) {
  if (gap_ == 0 || rest[0] != '\n') return false;
  --gap_;
  rest.remove_prefix(1);
  return true;
}

bool ReplyParser::read_answer(std::string_view& rest, ReplyParts& parts) {
  if (skip_gap(rest)) return true;
  std::string_view opened = rest;
  const Found opens = settled(take_marker(opened, rules_->form->text_open));
  if (opens == Found::not_yet) return false;
  const Found calls = opens == Found::yes ? Found::no : take_calls(rest, true, parts);
  if (calls == Found::not_yet) return false;
  gap_ = calls == Found::yes ? INT64_MAX : 0;
  if (opens == Found::yes) {
    rest = opened;
    open_gap(final_line_ends(rules_->form->text_open[0]));
  }
  if (calls == Found::no) stage_ = Stage::text;
  return true;
}

bool ReplyParser::read_text(std::string_view& rest, ReplyParts& parts) {
  if (skip_gap(rest)) return true;
  gap_ = 0;
  Found found = Found::no;
  if (!rules_->has_format) {
    if (rules_->form->has_channels)
      found = settled(take_marker(rest, rules_->form->reasoning_close));
    if (found == Found::yes) stage_ = Stage::start;
    if (found == Found::no) found = take_calls(rest, false, parts);
  }
  if (found == Found::no && calls_ > 0 && leading_blanks(rest) == rest.size()) return false;
  if (found == Found::no) move_first(rest, parts.text);
  if (found == Found::yes) gap_ = INT64_MAX;
  return found != Found::not_yet;
}

Found ReplyParser::take_calls(std::string_view& rest, bool is_at_start, ReplyParts& parts) {
  if (rules_->tools.empty()) return Found::no;
  const CallForm& form = *rules_->form->calls;
  const std::optional<CallForm::Object>& object = form.object;
  std::string_view text = rest;
  Found found = Found::no;
  for (size_t i = form.before.size(); i-- > 0 && found == Found::no;) {
    if (i > 0 || is_at_start || !form.is_bare())
      found = settled(take_marker(text, object ? object->before : form.before[i]));
  }
  std::vector<ParsedCall> calls;
  while (found == Found::yes) {
    found = settled(take_call(text, calls.emplace_back()));
    if (found != Found::yes) return found;
    if (form.is_bare() && tool_named(*rules_, calls.back().name) == nullptr) return Found::no;
    found = form.is_list ? settled(take_marker(text, object ? object->between : *form.between))
                         : Found::no;
  }
  if (found == Found::not_yet || calls.empty()) return found;
  found = settled(take_marker(text, object ? object->after : form.after));
  if (found != Found::yes) return found;
  rest = text;
  for (ParsedCall& call : calls) {
    if (rules_->has_one_call && calls_ > 0) break;
    call.index = calls_++;
    call.id = random_call_id();
    parts.calls.push_back(std::move(call));
  }
  return Found::yes;
}

Found ReplyParser::take_call(std::string_view& rest, ParsedCall& call) const {
  const CallForm& form = *rules_->form->calls;
  jinja::Value value;
  if (form.object) {
    const Found found = take_object(rest, "", value);
    return found == Found::yes ? read_call_object(value, form, call) : found;
  }
  rest.remove_prefix(leading_blanks(rest));
  const size_t length = std::ranges::find_if_not(rest, is_name_character) - rest.begin();
  if (length == rest.size()) return Found::not_yet;
  if (length == 0) return Found::no;
  call.name = std::exchange(rest, rest.substr(length)).substr(0, length);
  if (const Found found = take_marker(rest, form.middle); found != Found::yes) return found;
  const Tool* tool = tool_named(*rules_, call.name);
  const Found found =
      take_arguments(rest, form, tool != nullptr ? tool->types : ParameterTypes(), value);
  if (found == Found::yes) call.arguments = jinja::to_json(value);
  return found;
}

}  // namespace backspool
