// CSV and TSV, through libcsv. The first row names the columns.
#include "framework/core/reporting.h"
#include "framework/data/records.h"
#include "framework/data/sniffing.h"

#ifdef BACKSPOOL_HAS_LIBCSV
#include <csv.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

namespace backspool {
namespace {

constexpr size_t kMostColumns = 1 << 16;
constexpr unsigned char kStrictCsv = CSV_STRICT | CSV_STRICT_FINI;

bool is_line_end(char c) { return c == '\n' || c == '\r'; }

struct Dialect {
  char separator;
  bool is_padded = false;  ///< Spaces around a field are not part of it.
};

/// As the header shows it. Spreadsheets write semicolons where numbers have decimal commas, and
/// people type a space after each comma.
Dialect dialect_of(std::string_view start, DataFormat format) {
  std::string unquoted;
  bool is_quoted = false;
  for (const char c : start.substr(std::min(start.find_first_not_of("\r\n"), start.size()))) {
    if (c == '"') is_quoted = !is_quoted;
    if (!is_quoted && is_line_end(c)) break;
    if (!is_quoted) unquoted += c;
  }
  const auto count = [&](char c) { return std::ranges::count(unquoted, c); };
  constexpr std::string_view kSeparators = ",;\t";
  const char likeliest = *std::ranges::max_element(kSeparators, {}, count);
  if (format == DataFormat::tsv && (count('\t') > 0 || count(likeliest) == 0)) return {'\t'};
  return {likeliest, unquoted.find(std::string{likeliest, ' '}) != std::string::npos};
}

class TableReader {
 public:
  TableReader(std::string name, Dialect dialect) : name_(std::move(name)) {
    csv_init(&parser_, kStrictCsv);
    csv_set_delim(&parser_, dialect.separator);
    if (!dialect.is_padded) csv_set_space_func(&parser_, [](unsigned char) { return 0; });
    csv_set_blk_size(&parser_, 1 << 20);
  }
  TableReader(const TableReader&) = delete;
  TableReader& operator=(const TableReader&) = delete;
  ~TableReader() { csv_free(&parser_); }

  /// `text` is at most one line. Returns the record that it completes, if any.
  Json feed(std::string_view text) {
    if (row_bytes_ == 0) place_ = fmt::format("{}:{}", name_, line_);
    line_ += is_line_end(text.back()) ? 1 : 0;
    // Files that were joined each bring their byte-order mark, and their header.
    if (row_bytes_ == 0 && text.starts_with("\uFEFF")) text.remove_prefix(3);
    if (row_bytes_ == 0 && (text.empty() || is_line_end(text[0]))) return {};
    check_record_size(row_bytes_ += std::ssize(text), place_);
    while (true) {
      text.remove_prefix(parse(text));
      if (text.empty()) return take_row();
      if (csv_error(&parser_) != CSV_EPARSE) throw std::bad_alloc();
      if (parser_.quoted != 0) refuse_quotes("has text after its closing quote");
      // A quote within a field that did not begin with one can only be a character.
      csv_set_opts(&parser_, 0);
      text.remove_prefix(parse(text.substr(0, 1)));
      csv_set_opts(&parser_, kStrictCsv);
    }
  }

  Json finish() {
    if (csv_fini(&parser_, on_field, on_row, this) != 0) refuse_quotes("is never closed");
    return take_row();
  }

 private:
  size_t parse(std::string_view text) {
    return csv_parse(&parser_, text.data(), text.size(), on_field, on_row, this);
  }
  static void on_field(void* text, size_t size, void* self) {
    std::vector<std::string>& fields = static_cast<TableReader*>(self)->fields_;
    if (fields.size() <= kMostColumns)
      fields.emplace_back(std::string_view(static_cast<char*>(text), size));
  }
  static void on_row(int /*end*/, void* self) { static_cast<TableReader*>(self)->has_row_ = true; }

  [[noreturn]] void refuse_quotes(std::string_view problem) const {
    refuse("{}: a field that begins with a quote {}; quote it whole, and double the quotes in it",
           place_, problem);
  }

  Json take_row() {
    if (!std::exchange(has_row_, false)) return {};
    row_bytes_ = 0;
    std::vector<std::string> fields = std::exchange(fields_, {});
    if (fields.size() > kMostColumns)
      refuse("{}: the row passes the limit of {} columns", place_, kMostColumns);
    // With one column, a blank is a text and a comma is part of one.
    if (names_.size() != 1) {
      if (std::ranges::all_of(fields, [](const std::string& f) { return trimmed(f).empty(); }))
        return {};
      if (names_.empty()) {
        name_columns(fields);
        return Json();
      }
      while (fields.size() > names_.size() && fields.back().empty()) fields.pop_back();
      if (std::ranges::equal(fields, names_, {}, trimmed)) return {};
    }
    if (fields.size() != names_.size()) {
      refuse(
          "{}: the row has {} fields, and the header has {}; the first row must name the columns, "
          "and a field with a separator or a line end in it needs quotes",
          place_, fields.size(), names_.size());
    }
    nlohmann::json row = nlohmann::json::object();
    for (size_t i = 0; i < fields.size(); ++i) {
      if (!names_[i].empty()) row[names_[i]] = std::move(fields[i]);
    }
    return Json::of(std::move(row), place_);
  }

  void name_columns(const std::vector<std::string>& fields) {
    std::set<std::string> seen;
    for (const std::string& field : fields) {
      const std::string& name = names_.emplace_back(trimmed(field));
      if (name.empty() || seen.insert(name).second) continue;
      refuse("{}: two columns are named {}; the first row must name each once", place_,
             excerpt(name));
    }
  }

  csv_parser parser_{};
  std::string name_, place_;
  int64_t line_ = 1, row_bytes_ = 0;
  std::vector<std::string> names_, fields_;
  bool has_row_ = false;
};

}  // namespace

void read_table(TextReader& reader, DataFormat format, const RecordSink& use) {
  std::string piece = reader.next();
  const bool is_stated = has_stated_separator(piece);
  if (is_stated && (piece[4] & 0x80) != 0)
    refuse("{}:1: the separator must be ASCII", reader.path().string());
  TableReader table(reader.path().string(),
                    is_stated ? Dialect{piece[4]} : dialect_of(piece, format));
  for (piece.erase(0, is_stated ? 5 : 0); !piece.empty(); piece = reader.next()) {
    for (std::string_view rest = piece; !rest.empty();) {
      const size_t length = std::ranges::find_if(rest, is_line_end) - rest.begin() + 1;
      const std::string_view line = rest.substr(0, length);
      rest.remove_prefix(line.size());
      if (const Json record = table.feed(line); record && !use(record)) return;
    }
  }
  if (const Json record = table.finish()) use(record);
}

}  // namespace backspool

#else

void backspool::read_table(TextReader& reader, DataFormat format, const RecordSink& /*use*/) {
  refuse(
      "cannot read {}: this build has no libcsv; convert it to JSON Lines with: python3 -c 'import "
      "csv, json, sys; csv.field_size_limit(1 << 26); [print(json.dumps(r)) for r in "
      "csv.DictReader(open(0, encoding=\"utf-8-sig\"), dialect=\"{}\")]' < FILE > data.jsonl",
      reader.path().string(), format == DataFormat::tsv ? "excel-tab" : "excel");
}

#endif
