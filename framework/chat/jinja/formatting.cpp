// The two ways in which Python fills a pattern, as far as alignment, width and precision.
#include <algorithm>

#include "framework/chat/jinja/operators.h"
#include "framework/chat/jinja/printing.h"
#include "framework/chat/jinja/strings.h"
#include "framework/core/error.h"
#include "framework/core/reporting.h"

namespace backspool::jinja {
namespace {

struct Field {
  char side = 0, type = 0;
  bool has_zeros = false;
  int64_t width = 0, precision = -1;
};

bool skip_mark(std::string_view& text, char mark) {
  if (!text.starts_with(mark)) return false;
  text.remove_prefix(1);
  return true;
}

/// At most four digits.
int64_t take_count(std::string_view& text) {
  int64_t count = 0;
  for (; !text.empty() && text[0] >= '0' && text[0] <= '9' && count < 1000; text.remove_prefix(1))
    count = 10 * count + (text[0] - '0');
  return count;
}

Field take_field(std::string_view& text, char side) {
  Field field{.side = side, .has_zeros = skip_mark(text, '0'), .width = take_count(text)};
  if (skip_mark(text, '.')) field.precision = take_count(text);
  if (!text.empty()) {
    field.type = text[0];
    text.remove_prefix(1);
  }
  return field;
}

std::string filled(const Field& field, const Value& value) {
  std::string text;
  if (field.type == 's' || field.type == 'r') {
    text = field.type == 's' ? to_text(value) : to_repr(value);
    if (field.precision >= 0) text.resize(offset_of(text, field.precision));
  } else if (field.type == 'f') {
    text = fmt::format("{:.{}f}", value.real(), field.precision < 0 ? 6 : field.precision);
  } else if ((field.type == 'd' || field.type == 'x') && field.precision < 0) {
    text =
        field.type == 'd' ? std::to_string(value.integer()) : fmt::format("{:x}", value.integer());
  } else {
    refuse("the format type {} is not supported", excerpt({&field.type, 1}));
  }
  if (!field.has_zeros) return pad(text, field.width, field.side);
  if (field.type == 's' || field.type == 'r' || field.side != '>')
    refuse("that padding with zeros is not supported");
  return text.starts_with('-') ? "-" + pad(text.substr(1), field.width - 1, '>', "0")
                               : pad(text, field.width, '>', "0");
}

/// What follows the colon in braces.
std::string with_specification(std::string_view text, const Value& value) {
  if (text.empty()) return to_text(value);
  const std::string whole = excerpt(text);
  const bool is_left = skip_mark(text, '<') || (!skip_mark(text, '>') && !value.is_number());
  Field field = take_field(text, is_left ? '<' : '>');
  if (field.type == 0 && !value.is(Kind::real)) field.type = value.is_number() ? 'd' : 's';
  if (!text.empty() || field.type == 0 || (field.type == 's' && !value.is(Kind::string)))
    refuse("the format {} is not supported", whole);
  return filled(field, value);
}

}  // namespace

std::string format_percent(std::string_view pattern, const Value& values) {
  Buffer out;
  Cursor cursor(values.is(Kind::tuple) ? values : Value(List{values}));
  for (size_t at = 0; (at = find_text(pattern, "%")) != std::string_view::npos;) {
    out << pattern.substr(0, at);
    pattern.remove_prefix(at + 1);
    if (skip_mark(pattern, '%')) {
      out << "%";
      continue;
    }
    std::optional<Value> value;
    if (skip_mark(pattern, '(') && (at = find_text(pattern, ")")) != std::string_view::npos) {
      if (const Value* found = values.find(pattern.substr(0, at))) value = *found;
      pattern.remove_prefix(at + 1);
    } else {
      value = cursor.next();
    }
    if (!value) refuse("% lacks a value for its pattern");
    Field field = take_field(pattern, skip_mark(pattern, '-') ? '<' : '>');
    if (field.type == 'i') field.type = 'd';
    out << filled(field, field.type == 'd' ? truncated(*value) : *value);
  }
  if (!values.is(Kind::dict) && cursor.next()) refuse("% has more values than its pattern takes");
  return (out << pattern).take();
}

std::string format_braces(std::string_view pattern, const Arguments& values) {
  spend_on(pattern);
  Buffer out;
  size_t unnamed = 0;
  for (size_t at = 0; (at = pattern.find_first_of("{}")) != std::string_view::npos;) {
    const char brace = pattern[at];
    out << pattern.substr(0, at);
    pattern.remove_prefix(at + 1);
    if (skip_mark(pattern, brace)) {
      out << std::string_view(&brace, 1);
      continue;
    }
    const size_t end = pattern.find('}');
    if (brace == '}' || end == std::string_view::npos)
      refuse("format has a brace without its pair");
    std::string_view field = pattern.substr(0, end);
    pattern.remove_prefix(end + 1);
    const std::string_view name = field.substr(0, field.find_first_of(":!"));
    field.remove_prefix(name.size());
    std::string_view letters = name;
    const size_t index = name.empty() ? unnamed++ : take_count(letters);
    const Value* found = !letters.empty()                   ? find(values.named, name)
                         : index < values.positional.size() ? &values.positional[index]
                                                            : nullptr;
    if (found == nullptr) refuse("format has no argument {}", excerpt(name));
    Value value = *found;
    if (field.starts_with("!r") || field.starts_with("!s")) {
      value = field[1] == 'r' ? to_repr(value) : to_text(value);
      field.remove_prefix(2);
    }
    skip_mark(field, ':');
    out << with_specification(field, value);
  }
  return (out << pattern).take();
}

}  // namespace backspool::jinja
