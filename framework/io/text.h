// UTF-8, and text files as people save them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "framework/io/byte_reader.h"

namespace backspool {

/// The length of the valid UTF-8 character that `text` starts with; 0 if there is none.
size_t character_length(std::string_view text);
/// The length of the longest start of `text` that is valid UTF-8.
size_t valid_length(std::string_view text);
/// How many bytes at the end of `text` begin a character that more bytes could complete.
size_t unfinished_length(std::string_view text);
/// `character` is one valid character.
char32_t code_point(std::string_view character);
std::string to_utf8(char32_t code);
/// With U+FFFD in place of each invalid sequence.
std::string repaired(std::string_view text);
std::string replaced(std::string_view text, std::string_view from, std::string_view to);
std::string percent_decoded(std::string_view url);
/// With ASCII letters in lower case.
std::string lowered(std::string_view text);
std::string_view trimmed(std::string_view text);

struct TextRules {
  bool any_bytes = false;       ///< Otherwise what is not Unicode text is refused, naming its line.
  bool keep_line_ends = false;  ///< Otherwise CRLF becomes LF.
  int64_t longest_line = INT64_MAX;  ///< For `next_line`, which refuses a longer one.
};

/// Reads a file a piece at a time as UTF-8. A byte-order mark is dropped, and UTF-16 is converted.
class TextReader {
 public:
  explicit TextReader(ByteReader bytes, TextRules rules = {});
  explicit TextReader(const fs::path& path, TextRules rules = {})
      : TextReader(ByteReader(path, false), rules) {}

  const fs::path& path() const { return file_.path(); }
  /// How many line ends `next` has returned.
  int64_t lines_decoded() const { return lines_decoded_; }

  /// About a megabyte of whole characters; empty at the end.
  std::string next();
  /// The next line without its end; nothing at the end. Do not mix it with `next`.
  std::optional<std::string> next_line();
  /// "path:line" of the last line returned.
  std::string place() const;

 private:
  enum class Encoding : uint8_t { utf8, utf16_little, utf16_big };

  std::string take_utf8(bool is_last);
  std::string take_utf16(bool is_last);
  [[noreturn]] void refuse_after(std::string_view good, std::string_view problem) const;

  ByteReader file_;
  TextRules rules_;
  Encoding encoding_ = Encoding::utf8;
  std::string raw_;  ///< Read but not yet decoded.
  bool holds_return_ = false;
  int64_t lines_decoded_ = 0, lines_returned_ = 0;
  std::string lines_;
  size_t line_start_ = 0;
};

std::string read_text(const fs::path& path, TextRules rules = {});

}  // namespace backspool
