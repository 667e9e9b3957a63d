#include "framework/data/records.h"

#include "framework/core/plugins.h"
#include "framework/core/reporting.h"
#include "framework/data/parquet/plugin.h"
#include "framework/data/sniffing.h"

namespace backspool {
namespace {

const ParquetPlugin& parquet_plugin_for(const fs::path& path) try {
  return load_plugin<ParquetPlugin>("parquet");
} catch (const Error& error) {
  const std::string name = "'" + replaced(path.string(), "'", R"('\'')") + "'";
  refuse(
      "cannot read {}: {}; convert it to JSON Lines with: python3 -c 'import json, sys, "
      "pyarrow.parquet as p; [print(json.dumps(r, default=str)) for b in "
      "p.ParquetFile(sys.argv[1]).iter_batches(256) for r in b.to_pylist()]' {} > data.jsonl",
      path.string(), error.what(), name);
}

}  // namespace

void for_each_record(const DataFile& file, const RecordSink& use,
                     const std::vector<std::string>& fields) {
  if (file.format == DataFormat::parquet) return read_parquet(file.path, fields, use);
  ByteReader bytes(file.path, true);
  refuse_foreign_format(file, bytes.peek(512));
  if (is_web_page(bytes.peek(512)))
    refuse("{} is HTML or XML, not records; did its download fail?", file.path.string());
  TextReader reader(std::move(bytes), {.longest_line = kLargestRecord});
  if (file.format == DataFormat::json) return read_json_values(reader, use);
  if (file.format == DataFormat::csv || file.format == DataFormat::tsv)
    return read_table(reader, file.format, use);
  read_json_lines(reader, use);
}

void check_record_size(int64_t bytes, const std::string& place) {
  if (bytes <= kLargestRecord) return;
  refuse("{}: the record passes the limit of {}; split it, or close its quote or bracket", place,
         format_bytes(kLargestRecord));
}

void read_parquet(const fs::path& path, const std::vector<std::string>& fields,
                  const RecordSink& use) {
  const File file = open_unpacked(path);
  std::string start(std::min<int64_t>(file.size(), 64), '\0');
  file.read_at(0, start.data(), std::ssize(start));
  refuse_lfs_pointer(path, start);
  parquet_plugin_for(path).read(file, path, fields, use);
}

}  // namespace backspool
