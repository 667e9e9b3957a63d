// Parquet is read by a plug-in, because Arrow is large and Debian does not have it.
#pragma once

#include "framework/data/records.h"

namespace backspool {

struct ParquetPlugin {
  /// As `for_each_record`. `file` holds what messages call `name`.
  void (*read)(const File& file, const fs::path& name, const std::vector<std::string>& fields,
               const RecordSink& use);
};

}  // namespace backspool
