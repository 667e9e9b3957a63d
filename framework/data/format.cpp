#include "framework/data/format.h"

#include <algorithm>
#include <array>
#include <map>

#include "framework/io/text.h"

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

}  // namespace

DataFile DataFile::named(const fs::path& path, const DataRules& rules) {
  for (const auto& [name, format] : kFormatNames) {
    if (name == rules.format) return {path, format, true};
  }
  return {path, format_by_extension(path)};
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

}  // namespace backspool
