// Files for tests. Committed fixtures need no helper: tests run from the repository's root.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace backspool {

/// A new, empty folder that is removed with all that it holds.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }
  /// Writes a file, and the folders above it, and returns its path.
  std::filesystem::path write(const std::filesystem::path& name, std::string_view bytes) const;

 private:
  std::filesystem::path path_;
};

/// All of a file's bytes. Throws if it cannot be read.
std::string contents_of(const std::filesystem::path& file);

/// $BACKSPOOL_TEST_DATA/name; empty if that variable is not set.
std::filesystem::path test_data(const std::filesystem::path& name = {});

}  // namespace backspool

/// Begins a test that reads `test_data`.
#define SKIP_WITHOUT_TEST_DATA() \
  if (::backspool::test_data().empty()) GTEST_SKIP() << "BACKSPOOL_TEST_DATA is not set"
