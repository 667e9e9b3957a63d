// The records of a data file, streamed, and alike in every format.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "framework/data/format.h"
#include "framework/io/json.h"
#include "framework/io/text.h"

namespace backspool {

constexpr int64_t kLargestRecord = 64 << 20;

/// A record is a JSON value whose `place` is its file and line, or row. A row of a table is an
/// object: of strings from CSV and TSV, and also of numbers, lists and objects from Parquet.
/// Returning false ends the reading.
using RecordSink = std::function<bool(const Json& record)>;

/// If `fields` are named, others may stand as empty objects, which spares Parquet from reading
/// them. A file that is not named for records is taken for JSON Lines.
void for_each_record(const DataFile& file, const RecordSink& use,
                     const std::vector<std::string>& fields = {});

/// Refuses a record that has grown to `bytes`, if that is past the limit.
void check_record_size(int64_t bytes, const std::string& place);

// The readers behind `for_each_record`.
void read_json_lines(TextReader& reader, const RecordSink& use);
void read_json_values(TextReader& reader, const RecordSink& use);
void read_table(TextReader& reader, DataFormat format, const RecordSink& use);
void read_parquet(const fs::path& path, const std::vector<std::string>& fields,
                  const RecordSink& use);

}  // namespace backspool
