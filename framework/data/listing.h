// From the names that a user gives to the files that they stand for.
#pragma once

#include <string>
#include <vector>

#include "framework/data/format.h"

namespace backspool {

/// What one path, pattern, folder or URL stands for.
struct DatasetEntry {
  std::string name;
  std::vector<DataFile> files;
  std::vector<DataFile> validation;  ///< A folder's files that are named so, such as val.bin.
  std::vector<DataFile> tests;       ///< Those that are named for a test, which nothing trains on.
  fs::path tokenizer_folder;         ///< A folder of token files, which may hold their tokenizer.
};

/// Downloads URLs. Refuses a name that gives no file, and notes what it skips in a folder.
std::vector<DatasetEntry> find_dataset(const std::vector<std::string>& names,
                                       const DataRules& rules);

/// Notes what becomes of the files that are named as other splits, and refuses an entry that has
/// no others. `validation_use` completes "they are".
void check_training_files(const DatasetEntry& entry, std::string_view validation_use);

/// Without the entries' validation files.
std::vector<DataFile> files_in(const std::vector<DatasetEntry>& entries);

/// For lists that are meant to be whole.
constexpr size_t kManyNames = 100;
/// The first few of `names`, and how many more there are.
std::string some_of(const std::vector<std::string>& names, size_t most = 10);

}  // namespace backspool
