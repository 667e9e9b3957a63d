#include "tests/support/files.h"

#include <cstdlib>

#include "framework/core/error.h"

namespace backspool {

namespace fs = std::filesystem;

TempFolder::TempFolder() {
  std::string pattern = fs::temp_directory_path() / "backspool-test-XXXXXX";
  require(mkdtemp(pattern.data()) != nullptr, "TempFolder: cannot create {}", pattern);
  path_ = pattern;
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace backspool
