#include "framework/data/parquet/plugin.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <parquet/arrow/reader.h>
#include <parquet/arrow/schema.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "framework/core/plugins.h"
#include "framework/core/reporting.h"

namespace backspool {
namespace {

/// A row may be a whole book, so few are decoded at a time.
constexpr int64_t kRowsAtOnce = 4, kMostDecoderBytes = int64_t{2} << 30;
/// What a value counts for in a record's size, besides its text.
constexpr int64_t kBytesOfValue = 16;
constexpr int kDeepestColumn = 100;

/// An object keeps the order of its fields, which a chat template may print.
using Cell = nlohmann::ordered_json;

/// Turns one row's cells into JSON, within a record's limits.
struct RowConverter {
  std::string place;
  int64_t bytes = 0;
  bool has_objects = false;

  Cell value(const arrow::Array& array, int64_t row, int depth = 0) {
    if (depth > kDeepestColumn) refuse("{} is nested more than {} deep", place, kDeepestColumn);
    check_record_size(bytes += kBytesOfValue, place);
    if (array.IsNull(row)) return nullptr;
    switch (array.type_id()) {
      case arrow::Type::STRING:
      case arrow::Type::BINARY:
        return text(static_cast<const arrow::BinaryArray&>(array).GetView(row));
      case arrow::Type::LARGE_STRING:
      case arrow::Type::LARGE_BINARY:
        return text(static_cast<const arrow::LargeBinaryArray&>(array).GetView(row));
      case arrow::Type::STRING_VIEW:
      case arrow::Type::BINARY_VIEW:
        return text(static_cast<const arrow::BinaryViewArray&>(array).GetView(row));
      case arrow::Type::LIST:
      case arrow::Type::MAP:
        return list(static_cast<const arrow::ListArray&>(array), row, depth);
      case arrow::Type::LARGE_LIST:
        return list(static_cast<const arrow::LargeListArray&>(array), row, depth);
      case arrow::Type::FIXED_SIZE_LIST:
        return list(static_cast<const arrow::FixedSizeListArray&>(array), row, depth);
      case arrow::Type::STRUCT: {
        const auto& members = static_cast<const arrow::StructArray&>(array);
        Cell::object_t object;
        has_objects = true;
        for (int i = 0; i < members.num_fields(); ++i) {
          // Parquet gives each object the keys of all the others, as nulls.
          Cell member = value(*members.field(i), row, depth + 1);
          if (!member.is_null())
            object.emplace_back(repaired(array.type()->field(i)->name()), std::move(member));
        }
        return object;
      }
      case arrow::Type::DICTIONARY: {
        const auto& indices = static_cast<const arrow::DictionaryArray&>(array);
        return value(*indices.dictionary(), indices.GetValueIndex(row), depth + 1);
      }
      case arrow::Type::EXTENSION: {
        const auto& wrapped = static_cast<const arrow::ExtensionArray&>(array);
        Cell stored = value(*wrapped.storage(), row, depth + 1);
        return wrapped.extension_type()->extension_name() == "arrow.json" ? parsed(stored) : stored;
      }
      case arrow::Type::BOOL:
        return static_cast<const arrow::BooleanArray&>(array).Value(row);
      default: {  // A number, or something such as a date, as its text.
        const auto scalar = array.GetScalar(row);
        const std::string shown = scalar.ok() ? (*scalar)->ToString() : "";
        if (!arrow::is_numeric(array.type_id())) return text(shown);
        return Cell::accept(shown) ? Cell::parse(shown) : Cell();
      }
    }
  }

  /// Bytes that are not text, such as an image's, are absent.
  Cell text(std::string_view cell) {
    check_record_size(bytes += std::ssize(cell), place);
    return valid_length(cell) == cell.size() ? Cell(cell) : Cell();
  }

  Cell parsed(const Cell& cell) {
    if (!cell.is_string()) return cell;
    const auto& source = cell.get_ref<const std::string&>();
    Json::parse(source, place);  // It refuses what is not JSON, or is past the limits.
    has_objects = true;
    return Cell::parse(source);
  }

  template <class List>
  Cell list(const List& lists, int64_t row, int depth) {
    Cell items = Cell::array();
    for (int64_t i = 0; i < lists.value_length(row); ++i)
      items.push_back(value(*lists.values(), lists.value_offset(row) + i, depth + 1));
    return items;
  }
};

void add_leaves(const parquet::arrow::SchemaField& field, std::vector<int>& leaves) {
  if (field.is_leaf()) leaves.push_back(field.column_index);
  for (const parquet::arrow::SchemaField& child : field.children) add_leaves(child, leaves);
}

/// Parquet stores a column for each leaf of a field. If no field is one of `wanted`, all are read.
std::vector<int> columns_for(const parquet::arrow::FileReader& reader,
                             const std::vector<std::string>& wanted) {
  std::vector<int> chosen, all;
  for (const parquet::arrow::SchemaField& field : reader.manifest().schema_fields) {
    add_leaves(field, all);
    if (std::ranges::count(wanted, lowered(field.field->name()), lowered) > 0)
      add_leaves(field, chosen);
  }
  return chosen.empty() ? all : chosen;
}

void read_rows(const File& file, const fs::path& name, const std::vector<std::string>& fields,
               const RecordSink& use) {
  // A damaged header can ask for any amount of memory, so a small file gets less.
  const int64_t stored = file.size();
  const int64_t most_bytes = std::min(kMostDecoderBytes, 2 * most_unpacked(stored));
  const auto check = [&](const arrow::Status& status) {
    if (status.ok()) return;
    if (status.IsOutOfMemory()) {
      refuse(
          "{} passes the limit of {} for decoding, or the memory that there is; it is damaged, or "
          "its records are too large",
          name.string(), format_bytes(most_bytes));
    }
    refuse("{} is not a whole Parquet file ({}); is it cut short or damaged?", name.string(),
           repaired(trimmed(status.message().substr(0, status.message().find('\n')))));
  };
  const auto checked = [&](auto result) {
    check(result.status());
    return std::move(result).ValueUnsafe();
  };
  arrow::CappedMemoryPool pool(arrow::system_memory_pool(), most_bytes);
  parquet::ReaderProperties pages(&pool);
  pages.enable_buffered_stream();  // Otherwise a row group is read whole.
  pages.set_page_checksum_verification(true);
  parquet::ArrowReaderProperties batches(false);
  batches.set_batch_size(kRowsAtOnce);
  batches.set_pre_buffer(false);
  batches.set_arrow_extensions_enabled(true);
  parquet::arrow::FileReaderBuilder builder;
  check(builder.Open(checked(arrow::io::ReadableFile::Open(dup(file.descriptor()), &pool)), pages));
  const auto reader = checked(builder.memory_pool(&pool)->properties(batches)->Build());
  std::vector<int> groups(reader->num_row_groups());
  std::iota(groups.begin(), groups.end(), 0);
  const auto stream = checked(reader->GetRecordBatchReader(groups, columns_for(*reader, fields)));
  Cell::object_t unread;
  for (const parquet::arrow::SchemaField& column : reader->manifest().schema_fields) {
    const std::string& own = column.field->name();
    if (stream->schema()->GetAllFieldIndices(own).empty())
      unread.emplace_back(repaired(own), Cell::object());
  }

  int64_t rows = 0, bytes = 0;
  while (const std::shared_ptr<arrow::RecordBatch> batch = checked(stream->Next())) {
    check(batch->ValidateFull());
    for (int64_t row = 0; row < batch->num_rows(); ++row) {
      RowConverter converter{fmt::format("{}, row {}", name.string(), ++rows), kBytesOfValue};
      Cell::object_t cells = unread;
      for (int i = 0; i < batch->num_columns(); ++i)
        cells.emplace_back(repaired(batch->column_name(i)),
                           converter.value(*batch->column(i), row));
      check_expansion(name, stored, bytes += converter.bytes);
      const Cell record = std::move(cells);
      if (!use(Json::of(record, std::move(converter.place),
                        converter.has_objects ? record.dump() : "")))
        return;
    }
  }
}

void read_or_refuse(const File& file, const fs::path& name, const std::vector<std::string>& fields,
                    const RecordSink& use) try {
  read_rows(file, name, fields, use);
} catch (const parquet::ParquetException& error) {  // Some damage is thrown, not returned.
  refuse("{} is not a whole Parquet file ({}); is it cut short or damaged?", name.string(),
         excerpt(repaired(error.what())));
}

constexpr ParquetPlugin kParquetPlugin{read_or_refuse};

}  // namespace
}  // namespace backspool

BACKSPOOL_PLUGIN_ENTRY const void* backspool_plugin() { return &backspool::kParquetPlugin; }
