// Files for tests. Committed fixtures need no helper: tests run from the repository's root.
#pragma once

#include <filesystem>

namespace backspool {

/// A new, empty folder that is removed with all that it holds.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace backspool
