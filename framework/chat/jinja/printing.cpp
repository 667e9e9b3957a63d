#include "framework/chat/jinja/printing.h"

#include <algorithm>
#include <cmath>

#include "framework/chat/jinja/operators.h"
#include "framework/chat/jinja/strings.h"
#include "framework/core/error.h"

namespace backspool::jinja {
namespace {

std::string number_text(const Value& number) {
  if (number.is(Kind::integer)) return std::to_string(number.integer());
  if (!number.digits().empty()) return std::string(number.digits());
  if (std::isnan(number.real())) return "nan";
  const std::string text = fmt::format("{}", number.real());
  return text.find_first_of(".ei") == std::string::npos ? text + ".0" : text;
}

/// `escape` gives what stands for a character, or nothing if it stands for itself.
template <class Escape>
void write_quoted(std::string_view text, std::string_view quote, Escape escape, Buffer& out) {
  spend_on(text);
  out << quote;
  size_t written = 0;
  for (size_t at = 0, next = 0; at < text.size(); at = next) {
    const std::string_view character = character_at(text, at);
    next = at + character.size();
    const std::string escaped = character == quote  ? "\\" + std::string(quote)
                                : character == "\\" ? "\\\\"
                                : character == "\n" ? "\\n"
                                : character == "\r" ? "\\r"
                                : character == "\t" ? "\\t"
                                                    : escape(code_of(character));
    if (escaped.empty()) continue;
    out << text.substr(written, at - written) << escaped;
    written = next;
  }
  out << text.substr(written) << quote;
}

void write_string_repr(std::string_view text, Buffer& out) {
  const auto escape = [](uint32_t code) {
    return is_printable(code) ? ""
           : code < 0x100     ? fmt::format("\\x{:02x}", code)
           : code < 0x10000   ? fmt::format("\\u{:04x}", code)
                              : fmt::format("\\U{:08x}", code);
  };
  const bool is_doubled = text.find('\'') < text.size() && text.find('"') >= text.size();
  write_quoted(text, is_doubled ? "\"" : "'", escape, out);
}

void write_repr(const Value& value, Buffer& out) {
  std::string_view comma;
  if (value.is_null()) {
    out << (value.is(Kind::none) ? "None" : "Undefined");
  } else if (value.is(Kind::boolean)) {
    out << (value.is_true() ? "True" : "False");
  } else if (value.is_number()) {
    out << number_text(value);
  } else if (value.is(Kind::string)) {
    write_string_repr(value.string(), out << (value.is_markup() ? "Markup(" : ""));
    out << (value.is_markup() ? ")" : "");
  } else if (value.is(Kind::list) || value.is(Kind::tuple)) {
    out << (value.is(Kind::list) ? "[" : "(");
    for (const Value& item : value.items()) write_repr(item, out << std::exchange(comma, ", "));
    out << (value.is(Kind::list) ? "]" : value.length() == 1 ? ",)" : ")");
  } else if (value.is(Kind::dict)) {
    out << "{";
    for (const auto& [key, item] : value.entries()) {
      write_repr(key, out << std::exchange(comma, ", "));
      write_repr(item, out << ": ");
    }
    out << "}";
  } else {
    value.refuse_for("printing");
  }
}

void write_json_string(std::string_view text, bool only_ascii, Buffer& out) {
  const auto escape = [&](uint32_t code) -> std::string {
    if (code >= ' ' && (code < 0x7f || !only_ascii)) return "";
    if (code == '\b' || code == '\f') return code == '\b' ? "\\b" : "\\f";
    if (code < 0x10000) return fmt::format("\\u{:04x}", code);
    return fmt::format("\\u{:04x}\\u{:04x}", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
  };
  write_quoted(text, "\"", escape, out);
}

std::string json_scalar(const Value& value) {
  if (value.is(Kind::none)) return "null";
  if (value.is(Kind::boolean)) return value.is_true() ? "true" : "false";
  if (!value.is_number()) value.refuse_for("tojson");
  return replace(replace(number_text(value), "nan", "NaN"), "inf", "Infinity");
}

void write_json(const Value& value, const JsonStyle& style, int64_t level, Buffer& out) {
  std::string_view comma;
  const auto begin_line = [&](int64_t at_level) {
    if (style.indent) out << "\n" << repeat(*style.indent, at_level);
  };
  const auto begin_item = [&] {
    out << std::exchange(comma, style.comma);
    begin_line(level + 1);
  };
  if (value.is(Kind::string)) return write_json_string(value.string(), style.only_ascii, out);
  if (value.is(Kind::list) || value.is(Kind::tuple)) {
    out << "[";
    for (const Value& item : value.items()) {
      begin_item();
      write_json(item, style, level + 1, out);
    }
  } else if (value.is(Kind::dict)) {
    out << "{";
    Entries entries = value.entries();
    if (style.sorts_keys) sort_by_first(entries);
    for (const auto& [key, item] : entries) {
      begin_item();
      write_json_string(key.is(Kind::string) ? key.string() : json_scalar(key), style.only_ascii,
                        out);
      write_json(item, style, level + 1, out << style.colon);
    }
  } else {
    out << json_scalar(value);
    return;
  }
  if (value.is_true()) begin_line(level);
  out << (value.is(Kind::dict) ? "}" : "]");
}

}  // namespace

std::string to_text(const Value& value) {
  if (!value.is(Kind::string)) return value.is(Kind::undefined) ? "" : to_repr(value);
  spend(std::ssize(value.string()) / 256);
  return value.string();
}

std::string to_repr(const Value& value) {
  Buffer out;
  write_repr(value, out);
  return out.take();
}

std::string to_json(const Value& value, const JsonStyle& style) {
  Buffer out;
  write_json(value, style, 0, out);
  return out.take();
}

}  // namespace backspool::jinja
