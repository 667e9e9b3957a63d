#include "framework/data/sniffing.h"

#include <algorithm>
#include <array>

#include "framework/core/reporting.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

/// Takes `word`, and any white space before it, from the start of `text`.
bool take_word(std::string_view& text, std::string_view word) {
  const std::string_view rest = trimmed(text);
  if (rest.starts_with(word)) text = rest.substr(word.size());
  return rest.starts_with(word);
}

/// Takes the rest of a JSON string whose opening quote is gone.
bool take_string(std::string_view& text) {
  for (size_t at = 0; at < text.size() && text[at] != '\n'; at += text[at] == '\\' ? 2 : 1) {
    if (text[at] != '"') continue;
    text.remove_prefix(at + 1);
    return true;
  }
  return false;
}

/// "jsonl" or "json" for what starts like an object, or like a list of objects or of strings.
std::string_view json_like(std::string_view text) {
  const bool is_list = take_word(text, "["), is_object = take_word(text, "{");
  const bool is_one_line = !is_list && !text.starts_with('\n') && !text.starts_with('\r');
  if (!(is_list || is_object) || !take_word(text, "\"") || !take_string(text)) return "";
  if (is_object) return !take_word(text, ":") ? "" : is_one_line ? "jsonl" : "json";
  return take_word(text, ",") && take_word(text, "\"") ? "json" : "";
}

using TableRow = std::vector<std::string>;

/// The first whole rows that are not empty, if `text` were a table.
std::vector<TableRow> first_rows(std::string_view text, char separator) {
  constexpr size_t kRows = 20, kColumns = 1 << 16;
  std::vector<TableRow> rows;
  TableRow row(1);
  bool is_quoted = false;
  for (size_t at = 0; at < text.size() && rows.size() < kRows && row.size() < kColumns; ++at) {
    const char c = text[at];
    if (c == '"' && (is_quoted || trimmed(row.back()).empty() || text[at - 1] == '"')) {
      is_quoted = !is_quoted;
    } else if (!is_quoted && (c == '\n' || c == '\r')) {
      if (row != TableRow(1)) rows.push_back(std::exchange(row, TableRow(1)));
    } else if (!is_quoted && c == separator) {
      row.emplace_back();
    } else if (row.back().size() < 100) {  // That is enough to tell.
      row.back() += c;
    }
  }
  return rows;
}

bool is_column_name(std::string_view name) {
  return name.size() <= 40 && std::ranges::count(name, ' ') <= 3 &&
         std::ranges::all_of(name, [](unsigned char c) {
           return std::isalnum(c) != 0 || c >= 0x80 ||
                  std::string_view("_-. :/#%").find(c) != std::string::npos;
         });
}

/// Prose has a space after its commas, and code has its tabs and semicolons at a line's ends.
bool has_fields(const TableRow& row) {
  const auto is_field = [](const std::string& field) { return !field.empty() && field[0] != ' '; };
  return std::ranges::count_if(row, is_field) >= 2;
}

/// Whether a header names the text's column, or all rows have as many fields. With no header it
/// takes more rows to tell.
bool is_table(std::string_view text, char separator, std::string_view text_field) {
  const std::vector<TableRow> rows = first_rows(text, separator);
  if (rows.empty()) return false;
  const TableRow& first = rows[0];
  const bool has_header = std::ranges::all_of(first, is_column_name);
  const bool is_even =
      std::ranges::all_of(rows, [&](const TableRow& row) { return row.size() == first.size(); });
  if (has_header && std::ranges::count(first, text_field) > 0)
    return first.size() > 1 || separator == ',';
  if (!is_even || rows.size() < 3) return false;
  const auto is_text_field = [&](const std::string& name) {
    return first.size() > 1 && lowered(trimmed(name)) == lowered(text_field);
  };
  if (has_header && (has_fields(first) || std::ranges::any_of(first, is_text_field))) return true;
  return rows.size() >= 5 && std::ranges::all_of(rows, has_fields);
}

}  // namespace

void refuse_foreign_format(const DataFile& file, std::string_view start) {
  struct Foreign {
    size_t offset;
    std::string_view magic, what, cure;
  };
  using namespace std::string_view_literals;
  constexpr std::string_view kExport = "export it as JSON Lines or Parquet";
  static constexpr std::array<Foreign, 14> kForeign = {
      {{0, "PAR1\x15", "Parquet", "set data_format to parquet"},
       {0, "ARROW1\0"sv, "an Arrow file", kExport},
       {0, "\xff\xff\xff\xff", "an Arrow stream", kExport},
       {0, "SQLite format 3\0"sv, "a database", kExport},
       {0, "\x93NUMPY", "a NumPy file", "write its ids with tofile, as uint16 or uint32"},
       {0, "PK\3\4", "a zip archive, a spreadsheet or a PyTorch file",
        "unpack it, or save it as CSV"},
       {0, "\xd0\xcf\x11\xe0", "an Office document", "save it as text or CSV"},
       {0, "%PDF-", "a PDF", "extract its text"},
       {0, "7z\xbc\xaf", "a 7z archive", "unpack it"},
       {0, "Rar!\x1a\x07", "a RAR archive", "unpack it"},
       {0, "\x04\x22\x4d\x18", "compressed with LZ4", "unpack it"},
       {0, "\xfd\x37zXZ", "compressed twice", "unpack it"},
       {4, "1AY&SY", "compressed twice", "unpack it"},
       {257, "ustar", "a tar archive", "unpack it"}}};
  for (const auto& [offset, magic, what, cure] : kForeign) {
    if (!start.substr(std::min(offset, start.size())).starts_with(magic)) continue;
    if (magic == "ustar" && start[offset - 1] != '\0') continue;  // Prose has "mustard".
    refuse("{} is {}; {}{}", file.path.string(), what, cure,
           what == "Parquet" ? "" : ", since no data_format reads it");
  }
}

void check_not_binary(const DataFile& file, std::string_view start) {
  if (file.is_stated) return;
  refuse_foreign_format(file, start);
  const bool is_wide = start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff") ||
                       start.starts_with(std::string_view("\0\0\xfe\xff", 4));
  if (file.format == DataFormat::text || is_wide || start.find('\0') == std::string_view::npos)
    return;
  refuse(
      "{} has zero bytes, like token ids or UTF-16 without its mark; set data_format to uint16, "
      "uint32 or text, or save it as UTF-8",
      file.path.string());
}

void check_prose(const DataFile& file, std::string_view start, std::string_view text_field) {
  if (file.is_stated) return;
  const bool is_named_text = file.format == DataFormat::text;
  if (is_web_page(start)) {
    if (is_named_text)
      return note_once(
          fmt::format("note: {} is HTML or XML, and is read with its markup", file.path.string()));
    refuse("{} is HTML or XML, not prose; to take it with its markup, set data_format to text",
           file.path.string());
  }
  std::string_view other = json_like(start);
  if (other.empty() && is_table(start, '\t', text_field)) other = "tsv";
  if (other.empty() && (has_stated_separator(start) || is_table(start, ',', text_field) ||
                        is_table(start, ';', text_field)))
    other = "csv";
  if (other.empty()) return;
  if (!is_named_text) {
    refuse("{} looks like {}, but its name does not say so; set data_format to {}, or to text",
           file.path.string(), other, other);
  }
  note_once(fmt::format("note: {} looks like {}, but is read as text; data_format can change that",
                        file.path.string(), other));
}

void check_not_text(const DataFile& file, std::string_view start) {
  if (file.is_stated) return;
  refuse_foreign_format(file, start);
  // Real ids have control characters among their high bytes, and do not pair up as UTF-8.
  const auto is_control = [](unsigned char c) { return c < ' ' && std::isspace(c) == 0; };
  if (start.size() < 32 || std::ranges::any_of(start, is_control) ||
      valid_length(start) + unfinished_length(start) < start.size())
    return;
  refuse("{} is {}, not token ids; set data_format to what it is, or to uint16", file.path.string(),
         is_web_page(start) ? "an HTML page" : "text");
}

bool has_stated_separator(std::string_view start) {
  return start.starts_with("sep=") && start.size() > 5 && (start[5] == '\n' || start[5] == '\r');
}

bool is_web_page(std::string_view start) {
  const std::string lower = lowered(start.substr(0, 1024));
  std::string_view text = lower;
  take_word(text, "\xef\xbb\xbf");
  if (take_word(text, "<!--") && text.find("-->") != std::string_view::npos)
    text.remove_prefix(text.find("-->") + 3);
  constexpr std::array kFirstTags = {"<!doctype html", "<html",  "<head>",  "<head ", "<body",
                                     "<title>",        "<meta ", "<script", "<?xml"};
  return std::ranges::any_of(kFirstTags, [&](const char* tag) { return take_word(text, tag); });
}

}  // namespace backspool
