// From the names that a user gives to the files that they stand for.
#pragma once

#include <string>
#include <vector>

#include "framework/data/dataset/format.h"

namespace backspool {

/// What one path, pattern, folder or URL stands for.
struct DatasetEntry {
  std::string name;
  std::vector<DataFile> files;
  std::vector<DataFile> validation;  ///< A folder's val.bin.
  fs::path tokenizer_folder;         ///< A folder of token files, which may hold their tokenizer.
};

/// Downloads URLs. Refuses a name that gives no file, and notes what it skips in a folder.
std::vector<DatasetEntry> find_dataset(const std::vector<std::string>& names,
                                       const DataRules& rules);

/// Without the entries' validation files.
std::vector<DataFile> files_in(const std::vector<DatasetEntry>& entries);

/// The first few of `names`, and how many more there are.
std::string some_of(const std::vector<std::string>& names);

}  // namespace backspool
