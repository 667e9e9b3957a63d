// Which format a data file has. Its name or `data_format` decides, and its content can only object.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "framework/data/dataset/rules.h"
#include "framework/data/files.h"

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
  bool is_stated = false;        ///< `data_format` gave the format.
  bool is_alone = false;         ///< The dataset has no other file.
  bool is_under_rule_1 = false;  ///< It is not decompressed or questioned.

  static DataFile named(const fs::path& path, const DataRules& rules = {});

  bool holds_tokens() const { return format >= DataFormat::tokens; }
  bool holds_records() const { return format >= DataFormat::jsonl && !holds_tokens(); }
  auto operator<=>(const DataFile&) const = default;
};

/// The values of `data_format`.
std::vector<std::string> data_format_names();

bool has_packed_name(const fs::path& path);
/// In lower case, and from under any compression: ".jsonl" for "A.JSONL.gz".
std::string data_extension(const fs::path& path);

/// Refuses a file that starts like a well-known format that is not the one it is read as.
void refuse_foreign_format(const DataFile& file, std::string_view start);

/// The checks for a file that is read as text, on its first bytes and on its first text. If its
/// name settled that it is text, a doubt is only noted.
void check_not_binary(const DataFile& file, std::string_view start);
void check_prose(const DataFile& file, std::string_view start, std::string_view text_field);

bool is_web_page(std::string_view start);

}  // namespace backspool
