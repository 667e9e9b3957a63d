// Finds where each record of a JSON file ends, so that the parser sees one at a time.
#include <algorithm>

#include "framework/core/reporting.h"
#include "framework/data/records.h"

namespace backspool {
namespace {

/// Python writes these words for numbers that JSON lacks, and pandas has NaN for any missing value.
/// Each becomes null.
std::string without_python_numbers(std::string line) {
  if (line.find("NaN") == std::string::npos && line.find("Infinity") == std::string::npos)
    return line;
  std::string result;
  size_t copied = 0;
  for (size_t at = 0; at < line.size(); ++at) {
    if (line[at] == '"') {
      at = end_of_json_string(line, at);
      continue;
    }
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (at < copied || line.compare(at, word.size(), word) != 0) continue;
      result.append(line, copied, at - copied).append("null");
      copied = at + word.size();
    }
  }
  return result.append(line, copied);
}

/// Walks over the values at the top of a file, or within a list there.
class JsonCursor {
 public:
  static constexpr int kEnd = -1;

  explicit JsonCursor(TextReader& reader) : reader_(reader) {}

  /// The next character that is not white space.
  int peek() {
    for (; has_more(); ++at_) {
      const char c = piece_[at_];
      if (c != ' ' && c != '\t' && c != '\r' && c != '\n') return static_cast<unsigned char>(c);
      line_ += c == '\n' ? 1 : 0;
    }
    return kEnd;
  }

  bool take(char c) { return peek() == c && ++at_ > 0; }

  Json take_record() {
    const int first = peek();
    if (first != '{' && first != '"') refuse_here("a record, which is an object in braces,");
    // A list is often one line.
    std::string place = ++records_ > 1 && line_ == line_of_last_
                            ? fmt::format("{}, record {}", this->place(), records_)
                            : this->place();
    line_of_last_ = line_;
    std::string text;
    int64_t depth = 0;
    bool is_in_string = false, is_escaped = false, is_whole = false;
    while (!is_whole && has_more()) {
      const size_t begin = at_;
      while (!is_whole && at_ < piece_.size()) {
        const char c = piece_[at_++];
        if (c == '\n') ++line_;
        if (is_in_string) {
          is_in_string = is_escaped || c != '"';
          is_escaped = !is_escaped && c == '\\';
        } else {
          is_in_string = c == '"';
          depth += c == '{' || c == '[' ? 1 : c == '}' || c == ']' ? -1 : 0;
        }
        // No string has a line end in it, as the parser will say.
        is_whole = is_in_string ? c == '\n' : depth == 0;
      }
      text.append(piece_, begin, at_ - begin);
      check_record_size(std::ssize(text), place);
    }
    return Json::parse(without_python_numbers(std::move(text)), std::move(place));
  }

  [[noreturn]] void refuse_here(std::string_view expected) {
    const std::string found =
        peek() == kEnd ? "the file's end" : excerpt(repaired(piece_.substr(at_, 20)));
    refuse("{}: this is not a JSON list of records: {} should come, not {}", place(), expected,
           found);
  }

 private:
  bool has_more() {
    if (at_ == piece_.size()) {
      piece_ = reader_.next();
      at_ = 0;
    }
    return !piece_.empty();
  }
  std::string place() const { return fmt::format("{}:{}", reader_.path().string(), line_); }

  TextReader& reader_;
  std::string piece_;
  size_t at_ = 0;
  int64_t line_ = 1, line_of_last_ = 0, records_ = 0;
};

}  // namespace

void read_json_lines(TextReader& reader, const RecordSink& use) {
  while (std::optional<std::string> line = reader.next_line()) {
    const std::string_view text = trimmed(*line);
    if (text.empty()) continue;
    if (text.starts_with('[') || text == "{" || text.find("}\r{") != std::string_view::npos) {
      refuse(
          "{}: this is not JSON Lines; write one whole object on each line, or set data_format to "
          "json",
          reader.place());
    }
    if (!use(Json::parse(without_python_numbers(std::move(*line)), reader.place()))) return;
  }
}

void read_json_values(TextReader& reader, const RecordSink& use) {
  for (JsonCursor cursor(reader); cursor.peek() != JsonCursor::kEnd;) {
    const bool is_list = cursor.take('[');
    if (is_list && cursor.take(']')) continue;
    do {
      if (!use(cursor.take_record())) return;
    } while (is_list && cursor.take(','));
    if (is_list && !cursor.take(']')) cursor.refuse_here("a comma or ]");
  }
}

void for_each_json_line(const fs::path& file, const RecordSink& use) {
  for_each_record({file, DataFormat::jsonl}, use);
}

}  // namespace backspool
