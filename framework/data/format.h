// Which format a data file has, by its name or by `data_format`.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "framework/data/rules.h"
#include "framework/io/files.h"

namespace backspool {

enum class DataFormat : uint8_t {
  unsettled,  ///< Text, unless it is plainly not.
  text,
  jsonl,
  json,
  csv,
  tsv,
  parquet,
  tokens,  ///< As its header says; without one, uint16 unless it is plainly not.
  uint16,
  uint32
};

struct DataFile {
  fs::path path;
  DataFormat format = DataFormat::unsettled;
  bool is_stated = false;  ///< `data_format` gave the format.
  bool is_alone = false;   ///< The dataset has no other file.

  static DataFile named(const fs::path& path, const DataRules& rules = {});

  bool holds_tokens() const { return format >= DataFormat::tokens; }
  bool holds_records() const { return format >= DataFormat::jsonl && !holds_tokens(); }
  auto operator<=>(const DataFile&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// The values of `data_format`.
std::vector<std::string> data_format_names();

bool has_packed_name(const fs::path& path);
/// In lower case, and from under any compression: ".jsonl" for "A.JSONL.gz".
std::string data_extension(const fs::path& path);

}  // namespace backspool
