#include "framework/data/dataset/format.h"

#include <algorithm>
#include <array>
#include <map>

#include "framework/core/reporting.h"
#include "framework/data/text.h"

namespace backspool {
namespace {

constexpr std::array<std::pair<std::string_view, DataFormat>, 8> kFormatNames = {
    {{"text", DataFormat::text},
     {"jsonl", DataFormat::jsonl},
     {"json", DataFormat::json},
     {"csv", DataFormat::csv},
     {"tsv", DataFormat::tsv},
     {"parquet", DataFormat::parquet},
     {"uint16", DataFormat::uint16},
     {"uint32", DataFormat::uint32}}};

DataFormat format_by_extension(const fs::path& path) {
  static const std::map<std::string, DataFormat> kByExtension = {
      {".txt", DataFormat::text},     {".text", DataFormat::text},
      {".md", DataFormat::text},      {".jsonl", DataFormat::jsonl},
      {".ndjson", DataFormat::jsonl}, {".json", DataFormat::json},
      {".csv", DataFormat::csv},      {".tsv", DataFormat::tsv},
      {".bin", DataFormat::tokens},   {".parquet", DataFormat::parquet}};
  const auto found = kByExtension.find(data_extension(path));
  return found != kByExtension.end() ? found->second : DataFormat::unsettled;
}

DataFormat format_under_rule_1(const fs::path& path) {
  const fs::path extension = path.extension();
  if (extension == ".bin") return DataFormat::tokens;
  const bool is_json = extension == ".jsonl" || extension == ".ndjson" || extension == ".json" ||
                       extension == ".JSONL";
  return is_json ? DataFormat::jsonl : DataFormat::text;
}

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

bool is_column_name(std::string_view name) {
  return name.size() <= 40 && !name.starts_with(' ') && std::ranges::count(name, ' ') <= 3 &&
         std::ranges::all_of(name, [](unsigned char c) {
           return std::isalnum(c) != 0 || std::string_view("_-. :/#%").find(c) != std::string::npos;
         });
}

/// Whether the first line could name columns, and the rows after it have as many.
bool is_table(std::string_view text, char separator, std::string_view text_field) {
  constexpr size_t kRows = 20;
  std::vector<std::string> names(1);
  std::vector<size_t> widths;
  size_t width = 1, length = 0;
  bool is_quoted = false;
  for (size_t at = 0; at < text.size() && widths.size() < kRows; ++at, ++length) {
    const char c = text[at];
    if (c == '"') {
      is_quoted = !is_quoted;
    } else if (!is_quoted && (c == '\n' || c == '\r')) {
      if (length > 0) widths.push_back(width);
      width = 1, length = SIZE_MAX;
    } else if (!is_quoted && c == separator) {
      if (++width; widths.empty()) names.emplace_back();
    } else if (widths.empty()) {
      names.back() += c;
    }
  }
  if (widths.empty()) return false;
  if (std::ranges::count(names, text_field) > 0 && std::ranges::all_of(names, is_column_name))
    return names.size() > 1 || separator == ',';
  return widths.size() >= 3 && std::ssize(names) - std::ranges::count(names, "") >= 2 &&
         std::ranges::all_of(names, is_column_name) &&
         std::ranges::count(widths, names.size()) == std::ssize(widths);
}

}  // namespace

DataFile DataFile::named(const fs::path& path, const DataRules& rules) {
  for (const auto& [name, format] : kFormatNames) {
    if (name == rules.format) return {path, format, true};
  }
  if (rules.rule > 1) return {path, format_by_extension(path)};
  return {.path = path, .format = format_under_rule_1(path), .is_under_rule_1 = true};
}

std::vector<std::string> data_format_names() {
  std::vector<std::string> names = {"auto"};
  for (const auto& [name, format] : kFormatNames) names.emplace_back(name);
  return names;
}

bool has_packed_name(const fs::path& path) {
  constexpr std::array kPacked = {".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2"};
  return std::ranges::count(kPacked, lowered(path.extension().string())) > 0;
}

std::string data_extension(const fs::path& path) {
  return lowered((has_packed_name(path) ? path.stem() : path).extension().string());
}

void refuse_foreign_format(const DataFile& file, std::string_view start) {
  struct Foreign {
    size_t offset;
    std::string_view magic, what, cure;
  };
  using namespace std::string_view_literals;
  constexpr std::string_view kExport = "export it as JSON Lines or Parquet";
  static constexpr std::array<Foreign, 10> kForeign = {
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
       {257, "ustar", "a tar archive", "unpack it"}}};
  for (const auto& [offset, magic, what, cure] : kForeign) {
    if (!start.substr(std::min(offset, start.size())).starts_with(magic)) continue;
    if (offset > 0 && start[offset - 1] != '\0') continue;  // Prose has "mustard".
    refuse("{} is {}; {}{}", file.path.string(), what, cure,
           what == "Parquet" ? "" : ", since no data_format reads it");
  }
}

void check_not_binary(const DataFile& file, std::string_view start) {
  if (file.is_stated || file.is_under_rule_1) return;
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
  if (file.is_stated || file.is_under_rule_1) return;
  const bool is_named_text = file.format == DataFormat::text;
  if (!is_named_text && is_web_page(start)) {
    refuse("{} is HTML or XML, not prose; to take it with its markup, set data_format to text",
           file.path.string());
  }
  std::string_view other = json_like(start);
  if (other.empty() && is_table(start, '\t', text_field)) other = "tsv";
  if (other.empty() && (is_table(start, ',', text_field) || is_table(start, ';', text_field)))
    other = "csv";
  if (other.empty()) return;
  if (!is_named_text) {
    refuse("{} looks like {}, but its name does not say so; set data_format to {}, or to text",
           file.path.string(), other, other);
  }
  note_once(fmt::format("note: {} looks like {}, but is read as text; data_format can change that",
                        file.path.string(), other));
}

bool is_web_page(std::string_view start) {
  const std::string lower = lowered(start.substr(0, 1024));
  std::string_view text = lower;
  take_word(text, "\xef\xbb\xbf");
  if (take_word(text, "<!--") && text.find("-->") != std::string_view::npos)
    text.remove_prefix(text.find("-->") + 3);
  return std::ranges::any_of(std::array{"<!doctype html", "<html", "<head>", "<body", "<?xml"},
                             [&](const char* tag) { return take_word(text, tag); });
}

}  // namespace backspool
