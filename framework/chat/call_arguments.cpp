#include "framework/chat/call_arguments.h"

#include <cmath>

#include "framework/chat/jinja/printing.h"
#include "framework/chat/messages.h"
#include "framework/io/json.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

/// Removes a string in Python's or JSON's quotes, and returns it as JSON.
std::optional<std::string> take_quoted(std::string_view& text) {
  std::string json = "\"";
  for (size_t at = 1; at < text.size(); ++at) {
    if (text[at] == text[0]) {
      text.remove_prefix(at + 1);
      return json + '"';
    }
    if (text[at] == '\\' && at + 1 < text.size()) {
      const char next = text[++at];
      json += next == '\'' ? "'" : next == 'x' ? "\\u00" : std::string{'\\', next};
    } else {
      json += text[at] == '"' ? "\\\"" : std::string(1, text[at]);
    }
  }
  return std::nullopt;
}

/// Removes one value, and returns it in JSON's spelling; nothing if the text ends first. It may be
/// written as Python prints it, or with bare keys and strings between two of `quote`.
std::optional<std::string> take_loose_value(std::string_view& text, std::string_view quote) {
  static const std::map<std::string_view, std::string_view> kWords = {
      {"True", "true"}, {"False", "false"}, {"None", "null"}};
  std::string json, open;
  const auto take = [&](size_t count) {
    const std::string_view start = text.substr(0, count);
    text.remove_prefix(start.size());
    return start;
  };
  while (json.empty() || !open.empty()) {
    while (!text.empty() && is_blank_character(text[0])) take(1);
    if (text.empty()) return std::nullopt;
    const char c = text[0];
    if (!quote.empty() && text.starts_with(quote)) {
      const size_t end = text.find(quote, quote.size());
      if (end == std::string_view::npos) return std::nullopt;
      json += jinja::to_json(take(end).substr(quote.size()));
      take(quote.size());
    } else if (c == '"' || c == '\'') {
      const std::optional<std::string> string = take_quoted(text);
      if (!string) return std::nullopt;
      json += *string;
    } else if (std::string_view("{}[],:").find(c) != std::string_view::npos) {
      if (c == '{' || c == '[') open += c;
      if ((c == '}' || c == ']') && !open.empty()) open.pop_back();
      json += take(1);
    } else if (open.ends_with('{') && !json.ends_with(':')) {
      json += jinja::to_json(trimmed(take(text.find_first_of(":}"))));
    } else {
      const std::string_view word = take(text.find_first_of(",]} \n\t\r"));
      json += std::string(kWords.contains(word) ? kWords.at(word) : word) + " ";
    }
  }
  return json;
}

std::string type_name_of(const jinja::Value& value) {
  if (value.is(jinja::Kind::boolean)) return "boolean";
  // A schema that allows any number has both types.
  if (value.is_number()) return value.real() == std::floor(value.real()) ? "integer" : "number";
  if (value.is(jinja::Kind::string)) return "string";
  return value.is_null() ? "null" : value.is(jinja::Kind::dict) ? "object" : "array";
}

/// Nothing but the tool's schema says whether a bare `01234` or `true` is a string.
jinja::Value typed_value(std::string_view text, const std::set<std::string>* types) {
  std::string_view rest = text;
  const std::optional<std::string> json = take_loose_value(rest, "");
  const jinja::Value value = json && trimmed(rest).empty() ? json_within(*json) : jinja::Value();
  if (value.is(jinja::Kind::undefined) || value.is(jinja::Kind::string)) return text;
  const bool fits =
      types == nullptr || !types->contains("string") || types->contains(type_name_of(value));
  return fits ? value : text;
}

/// Removes the text through the next `closer`, and returns what came before it. One within the
/// strings of a list or an object closes nothing, unless the value may be a bare string instead.
std::optional<std::string_view> take_bare_value(std::string_view& text, std::string_view closer,
                                                bool may_be_string) {
  const std::string_view start = trimmed(text);
  const bool has_strings = !may_be_string && (start.starts_with('[') || start.starts_with('{'));
  std::string_view rest = text;
  while (!rest.starts_with(closer)) {
    if (rest.empty()) return std::nullopt;
    if (!has_strings || (rest[0] != '"' && rest[0] != '\'')) {
      rest.remove_prefix(1);
    } else if (!take_quoted(rest)) {
      return std::nullopt;
    }
  }
  const size_t length = text.size() - rest.size();
  return std::exchange(text, rest.substr(closer.size())).substr(0, length);
}

Found take_tagged(std::string_view& text, const CallForm& form, const ParameterTypes& types,
                  jinja::Value& arguments) {
  const std::string_view closer = trimmed(form.value_close);
  // The white space that the template puts around each value is no part of it.
  const std::string lead = form.key_close.substr(form.key_close.find_last_not_of(" \n") + 1);
  const std::string trail = form.value_close.substr(0, form.value_close.find(closer));
  jinja::Entries entries;
  Found found = Found::no;
  while ((found = take_marker(text, form.key_open)) == Found::yes) {
    const size_t end = text.find(trimmed(form.key_close)[0]);
    if (end == std::string_view::npos) return Found::not_yet;
    const std::string key(trimmed(std::exchange(text, text.substr(end)).substr(0, end)));
    found = take_marker(text, form.key_close_of_string);
    const bool is_string = found == Found::yes && form.key_close != form.key_close_of_string;
    if (found == Found::no) found = take_marker(text, form.key_close);
    if (found != Found::yes) return found;
    const auto listed = types.find(key);
    const std::set<std::string>* allowed = listed == types.end() ? nullptr : &listed->second;
    std::optional<std::string_view> value = take_bare_value(
        text, closer, is_string || allowed == nullptr || allowed->contains("string"));
    if (!value) return Found::not_yet;
    if (value->starts_with(lead)) value->remove_prefix(lead.size());
    if (value->ends_with(trail)) value->remove_suffix(trail.size());
    jinja::put(entries, key, is_string ? *value : typed_value(*value, allowed));
  }
  arguments = std::move(entries);
  return found == Found::no ? Found::yes : found;
}

}  // namespace

std::string type_of_bare_value(std::string_view text, const std::set<std::string>& types) {
  return type_name_of(typed_value(text, &types));
}

Found take_object(std::string_view& text, std::string_view quote, jinja::Value& object) {
  std::string_view rest = text;
  if (const Found found = take_marker(rest, "{"); found != Found::yes) return found;
  if (quote.empty()) {
    size_t at = text.size() - rest.size();
    for (int depth = 1; depth > 0; ++at) {
      if (at >= text.size()) return Found::not_yet;
      if (text[at] == '"') {
        at = end_of_json_string(text, at);
      } else if (text[at] == '{' || text[at] == '}') {
        depth += text[at] == '{' ? 1 : -1;
      }
    }
    object = json_within(std::exchange(text, text.substr(at)).substr(0, at));
  } else {
    const std::optional<std::string> json = take_loose_value(text, quote);
    if (!json) return Found::not_yet;
    object = json_within(*json);
  }
  return object.is(jinja::Kind::dict) ? Found::yes : Found::no;
}

Found take_arguments(std::string_view& text, const CallForm& form, const ParameterTypes& types,
                     jinja::Value& arguments) {
  if (form.arguments == CallForm::Arguments::tagged)
    return take_tagged(text, form, types, arguments);
  return take_object(text, form.quote, arguments);
}

}  // namespace backspool
