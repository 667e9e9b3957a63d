#include "framework/chat/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "framework/chat/jinja/strings.h"
#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/io/text.h"

namespace backspool::jinja {
namespace {

/// Reads the digits of an escape, and removes them.
char32_t take_code(std::string_view& text, size_t digits, int base) {
  uint32_t code = 0;
  const char* end = text.data() + std::min(digits, text.size());
  const size_t read = std::from_chars(text.data(), end, code, base).ptr - text.data();
  if ((base == 16 && read < digits) || code > 0x10ffff || (code >= 0xd800 && code < 0xe000))
    refuse("a string has an escape that is no character");
  text.remove_prefix(read);
  return code;
}

/// Python's escapes. One that it does not know keeps its backslash.
std::string unescaped(std::string_view text) {
  constexpr std::string_view kLetters = "\\'\"abfnrtv", kMeanings = "\\'\"\a\b\f\n\r\t\v";
  std::string result;
  for (size_t at = 0; (at = text.find('\\')) != std::string_view::npos;) {
    result += text.substr(0, at);
    text.remove_prefix(at + 1);
    const char c = text[0];
    if (c >= '0' && c <= '7') {
      result += to_utf8(take_code(text, 3, 8));
      continue;
    }
    if (c == 'N' || (c & 0x80) != 0)
      refuse("the escape \\{} is not supported", repaired(character_at(text, 0)));
    text.remove_prefix(1);
    if (c == 'x' || c == 'u' || c == 'U') {
      result += to_utf8(take_code(text, c == 'x' ? 2 : c == 'u' ? 4 : 8, 16));
    } else if (kLetters.find(c) != std::string_view::npos) {
      result += kMeanings[kLetters.find(c)];
    } else if (c != '\n') {
      result += {'\\', c};
    }
  }
  return result.append(text);
}

class Lexer {
 public:
  Lexer(std::string_view source, int& line) : source_(source), rest_(source), line_(line) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      size_t at = rest_.find('{');
      while (at < rest_.size() && rest_.substr(at + 1, 1).find_first_of("{%#") != 0)
        at = rest_.find('{', at + 1);
      take_text(std::min(at, rest_.size()));
      if (rest_.starts_with("{#")) {
        skip_comment();
      } else if (const size_t length = lone_tag_length(rest_, "raw")) {
        take_raw(length);
      } else if (!rest_.empty()) {
        take_tag();
      }
    }
    add(Token::Type::end, "the template's end");
    return std::move(tokens_);
  }

 private:
  std::string_view advance(size_t count) {
    const std::string_view passed = rest_.substr(0, count);
    line_ += static_cast<int>(std::ranges::count(passed, '\n'));
    rest_.remove_prefix(passed.size());
    return passed;
  }
  bool skip(std::string_view mark) {
    return rest_.starts_with(mark) && !advance(mark.size()).empty();
  }
  void skip_space() { advance(rest_.size() - strip(rest_, Ends::left).size()); }
  void add(Token::Type type, std::string_view text, Value value = {}) {
    tokens_.push_back({type, std::string(text), std::move(value), line_});
  }

  /// The text before a tag loses all its last white space to a `-`, and a block's indentation.
  void take_text(size_t length) {
    const bool begins_line = rest_.data() == source_.data() || rest_.data()[-1] == '\n';
    std::string_view text = advance(length);
    const std::string_view mark = rest_.substr(std::min<size_t>(2, rest_.size()), 1);
    const size_t last_line = text.rfind('\n') + 1;
    if (mark == "-") {
      text = strip(text, Ends::right);
    } else if (!rest_.empty() && !rest_.starts_with("{{") && mark != "+" &&
               (last_line > 0 || begins_line) && strip(text.substr(last_line)).empty()) {
      text = text.substr(0, last_line);
    }
    if (!text.empty()) add(Token::Type::text, text);
  }

  void skip_opening() {
    advance(2);
    if (!skip("-")) skip("+");
  }

  /// With what goes after it: all white space for a `-`, and otherwise a block's line end.
  bool skip_closing(const std::string& closing) {
    if (skip("-" + closing)) {
      skip_space();
      return true;
    }
    if (closing == "}}") return skip(closing);
    return skip("+" + closing) || skip(closing + "\n") || skip(closing);
  }

  void skip_comment() {
    skip_opening();
    const size_t end = rest_.find("#}");
    if (end == std::string_view::npos) refuse("a comment is not closed");
    advance(end - (end > 0 && (rest_[end - 1] == '-' || rest_[end - 1] == '+') ? 1 : 0));
    skip_closing("#}");
  }

  /// If `text` begins with a block of this one word, the length up to its closing mark.
  static size_t lone_tag_length(std::string_view text, std::string_view word) {
    if (!text.starts_with("{%")) return 0;
    std::string_view rest =
        strip(text.substr(text.substr(2, 1).find_first_of("-+") == 0 ? 3 : 2), Ends::left);
    if (!rest.starts_with(word)) return 0;
    rest = strip(rest.substr(word.size()), Ends::left);
    const bool closes =
        rest.starts_with("%}") || rest.starts_with("-%}") || rest.starts_with("+%}");
    return closes ? text.size() - rest.size() : 0;
  }

  void take_raw(size_t opening) {
    advance(opening);
    if (!skip("%}")) skip_closing("%}");
    size_t end = rest_.find("{%");
    while (end < rest_.size() && lone_tag_length(rest_.substr(end), "endraw") == 0)
      end = rest_.find("{%", end + 1);
    if (end == std::string_view::npos) refuse("raw has no endraw");
    take_text(end);
    advance(lone_tag_length(rest_, "endraw"));
    skip_closing("%}");
  }

  void take_tag() {
    const std::string closing = rest_[1] == '{' ? "}}" : "%}";
    add(Token::Type::sign, rest_.substr(0, 2));
    skip_opening();
    for (int brackets = 0; skip_space(), brackets > 0 || !skip_closing(closing);) {
      if (rest_.empty()) refuse("a tag lacks its {}", closing);
      const char c = rest_[0];
      if (c == '"' || c == '\'') {
        take_string();
      } else if (c >= '0' && c <= '9') {
        take_number();
      } else if (!take_name()) {
        take_sign();
        brackets += c == '(' || c == '[' || c == '{'   ? 1
                    : c == ')' || c == ']' || c == '}' ? -1
                                                       : 0;
      }
    }
    add(Token::Type::sign, closing);
  }

  void take_string() {
    size_t end = 1;
    while (end < rest_.size() && rest_[end] != rest_[0]) end += rest_[end] == '\\' ? 2 : 1;
    if (end >= rest_.size()) refuse("a string is not closed");
    add(Token::Type::literal, "a string", unescaped(rest_.substr(1, end - 1)));
    advance(end + 1);
  }

  void take_number() {
    const auto digits_end = [&](size_t from) {
      return std::min(rest_.find_first_not_of("0123456789_", from), rest_.size());
    };
    const auto has = [&](size_t at, std::string_view any) {
      return at < rest_.size() && any.find(rest_[at]) != std::string_view::npos;
    };
    const size_t whole = digits_end(0);
    size_t end = whole;
    if (rest_.data()[-1] != '.') {  // In a.0.1 both numbers are indices.
      if (has(end, ".") && has(end + 1, "0123456789")) end = digits_end(end + 1);
      const size_t exponent = end + (has(end + 1, "+-") ? 2 : 1);
      if (has(end, "eE") && has(exponent, "0123456789")) end = digits_end(exponent);
    }
    if (has(end, "xXbB")) refuse("numbers that are not decimal are not supported");
    const std::string text = replaced(advance(end), "_", "");
    const auto parsed = [&](auto number) -> Value {
      if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc())
        refuse("the number {} is too large", excerpt(text));
      return number;
    };
    add(Token::Type::literal, "a number", end == whole ? parsed(int64_t{}) : parsed(double{}));
  }

  bool take_name() {
    size_t end = 0;
    for (char32_t code = 0; code = code_of(character_at(rest_, end)),
                  is_letter(code) || is_digit(code) || code == '_';)
      end += character_at(rest_, end).size();
    if (end > 200) refuse("a name is longer than 200 bytes");
    if (end > 0) add(Token::Type::name, advance(end));
    return end > 0;
  }

  void take_sign() {
    for (const std::string_view sign : {"//", "**", "==", "!=", ">=", "<="}) {
      if (skip(sign)) return add(Token::Type::sign, sign);
    }
    if (rest_.substr(0, 1).find_first_of("+-/*%~[](){}><=.:|,") != 0)
      refuse("{} has no meaning in a tag", excerpt(repaired(character_at(rest_, 0))));
    add(Token::Type::sign, advance(1));
  }

  std::string_view source_, rest_;
  int& line_;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokens_of(std::string_view source, int& line) {
  std::string text = replaced(replaced(source, "\r\n", "\n"), "\r", "\n");
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text, line).run();
}

}  // namespace backspool::jinja
