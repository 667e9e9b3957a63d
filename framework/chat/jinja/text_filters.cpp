// The filters that work on one string or number.
#include <charconv>
#include <cmath>

#include "framework/chat/jinja/builtins.h"
#include "framework/chat/jinja/operators.h"
#include "framework/chat/jinja/printing.h"
#include "framework/chat/jinja/strings.h"
#include "framework/core/error.h"

namespace backspool::jinja {
namespace {

/// A string stays as it is, markup or not.
Value as_string(const Value& value) { return value.is(Kind::string) ? value : to_text(value); }

Value through_method(const char* name, const Value& value, Arguments& a) {
  return call(attribute_of(as_string(value), name), a.rest());
}

Value default_filter(const Value& value, Arguments& a) {
  const Value fallback = a.take("default_value", "");
  const bool needs_truth = a.take("boolean", false).is_true();
  return value.is(Kind::undefined) || (needs_truth && !value.is_true()) ? fallback : value;
}

Value escape_filter(const Value& value, Arguments& /*a*/) {
  return value.is_markup() ? value : Value(escape_html(to_text(value))).as_markup();
}

Value replace_filter(const Value& value, Arguments& a) {
  const Value from = a.take("old"), to = a.take("new"), most = a.take("count", Value::none());
  return replace(to_text(value), to_text(from), to_text(to), most.is_null() ? -1 : most.integer());
}

std::string indentation(const Value& width) {
  return width.is(Kind::string) ? width.string() : repeat(" ", width.integer());
}

Value indent_filter(const Value& value, Arguments& a) {
  const std::string indent = indentation(a.take("width", 4));
  const bool has_first = a.take("first", false).is_true();
  const bool has_blank = a.take("blank", false).is_true();
  const List lines = split_lines(value.string() + "\n");
  Buffer text;
  text << (has_first ? indent : "") << lines[0].string();
  for (size_t i = 1; i < lines.size(); ++i)
    text << "\n" << (has_blank || lines[i].is_true() ? indent : "") << lines[i].string();
  return Value(text.take()).as_markup(value.is_markup());
}

/// Unlike the method, it begins a word only after a space, a hyphen or an opening bracket.
Value title_filter(const Value& value, Arguments& /*a*/) {
  Buffer text;
  std::string word;
  for (const Value& item : list_of(to_text(value))) {
    const std::string& character = item.string();
    if (is_space(code_of(character)) || character.find_first_of("-({[<") == 0) {
      text << in_case(std::exchange(word, ""), Case::capitalized) << character;
    } else {
      word += character;
    }
  }
  return (text << in_case(word, Case::capitalized)).take();
}

Value truncate_filter(const Value& value, Arguments& a) {
  const Value length = a.take("length", 255), cuts_words = a.take("killwords", false);
  const Value end = a.take("end", "..."), leeway = a.take("leeway", 5);
  if (length.integer() < end.length()) refuse("truncate has a length shorter than its end");
  if (compare("<=", value.length(), calculate("+", length, leeway))) return value;
  const std::string& text = value.string();
  std::string kept = text.substr(0, offset_of(text, length.integer() - end.length()));
  if (!cuts_words.is_true()) kept = kept.substr(0, kept.rfind(' '));
  return calculate("+", Value(kept).as_markup(value.is_markup()), end);
}

Value wordcount_filter(const Value& value, Arguments& /*a*/) {
  int64_t words = 0;
  bool was_in_word = false;
  for (const Value& character : list_of(to_text(value))) {
    const char32_t code = code_of(character.string());
    const bool is_in_word = is_alphanumeric(code) || code == '_';
    words += is_in_word && !was_in_word ? 1 : 0;
    was_in_word = is_in_word;
  }
  return words;
}

Value format_filter(const Value& value, Arguments& a) {
  const Arguments all = a.rest();
  return calculate("%", as_string(value),
                   all.named.empty() ? Value(all.positional, Kind::tuple) : Value(all.named));
}

/// transformers replaces Jinja's, which escapes HTML and sorts keys.
Value tojson_filter(const Value& value, Arguments& a) {
  JsonStyle style{.only_ascii = a.take("ensure_ascii", false).is_true()};
  if (const Value indent = a.take("indent", Value::none()); !indent.is(Kind::none)) {
    style.indent = indentation(indent);
    style.comma = ",";
  }
  if (const Value pair = a.take("separators", Value::none()); !pair.is(Kind::none)) {
    style.comma = item_of(pair, 0).string();
    style.colon = item_of(pair, 1).string();
  }
  style.sorts_keys = a.take("sort_keys", false).is_true();
  return to_json(value, style);
}

/// The number that a value is or spells, if any.
std::optional<Value> number_in(const Value& value) {
  if (value.is(Kind::undefined)) value.refuse_for("int or float");
  if (value.is_number()) return value;
  if (!value.is(Kind::string)) return std::nullopt;
  std::string text = replace(strip(value.string()), "_", "");
  if (text.starts_with('+')) text.erase(0, 1);
  const auto spells = [&](auto& number) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    return error == std::errc() && end == text.data() + text.size();
  };
  spend_on(text);
  if (int64_t whole = 0; spells(whole)) return whole;
  if (double real = 0; spells(real)) return real;
  return std::nullopt;
}

Value int_filter(const Value& value, Arguments& a) {
  const Value fallback = a.take("default", 0);
  const std::optional<Value> number = number_in(value);
  return number && std::isfinite(number->real()) ? truncated(*number) : fallback;
}

Value float_filter(const Value& value, Arguments& a) {
  const Value fallback = a.take("default", 0.0);
  const std::optional<Value> number = number_in(value);
  return number ? number->real() : fallback;
}

Value round_filter(const Value& value, Arguments& a) {
  const int64_t digits = a.take("precision", 0).integer();
  const Value method = a.take("method", "common");
  if (digits < 0 || digits > 18) refuse("round to {} digits is not supported", digits);
  if (method.string() == "common") {
    if (value.is_whole()) return value.integer();
    return number_in(fmt::format("{:.{}f}", value.real(), digits)).value_or(value).real();
  }
  if (method.string() != "ceil" && method.string() != "floor") refuse("round has no such method");
  const double scale = std::pow(10, digits), scaled = value.real() * scale;
  return (method.string() == "ceil" ? std::ceil(scaled) : std::floor(scaled)) / scale + 0.0;
}

Value abs_filter(const Value& value, Arguments& /*a*/) {
  return calculate("*", value, std::signbit(value.real()) ? -1 : 1);
}

}  // namespace

const Builtins& text_filters() {
  static const Builtins kFilters = {
      {"abs", abs_filter},
      {"capitalize", [](auto& v, auto& a) { return through_method("capitalize", v, a); }},
      {"center",
       [](auto& v, auto& a) -> Value {
         return pad(to_text(v), a.take("width", 80).integer(), '^');
       }},
      {"d", default_filter},
      {"default", default_filter},
      {"e", escape_filter},
      {"escape", escape_filter},
      {"float", float_filter},
      {"forceescape", [](auto& v, auto& a) { return escape_filter(v.as_markup(false), a); }},
      {"format", format_filter},
      {"indent", indent_filter},
      {"int", int_filter},
      {"lower", [](auto& v, auto& a) { return through_method("lower", v, a); }},
      {"replace", replace_filter},
      {"round", round_filter},
      {"safe", [](auto& v, auto&) { return as_string(v).as_markup(); }},
      {"string", [](auto& v, auto&) { return as_string(v); }},
      {"title", title_filter},
      {"tojson", tojson_filter},
      {"trim", [](auto& v, auto& a) { return through_method("strip", v, a); }},
      {"truncate", truncate_filter},
      {"upper", [](auto& v, auto& a) { return through_method("upper", v, a); }},
      {"wordcount", wordcount_filter}};
  return kFilters;
}

Value apply_filter(const std::string& name, const Value& value, Arguments arguments) {
  const Deeper deeper;
  const Builtins& filters = text_filters().contains(name) ? text_filters() : list_filters();
  if (!filters.contains(name))
    refuse("the filter {} is not supported", to_repr(name.substr(0, 50)));
  const Builtin filter = filters.at(name);
  Value result = filter(value, arguments);
  arguments.check_taken(name);
  return result;
}

}  // namespace backspool::jinja
