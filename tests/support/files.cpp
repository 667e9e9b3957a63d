#include "tests/support/files.h"

#include <cstdlib>
#include <fstream>
#include <sstream>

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

fs::path TempFolder::write(const fs::path& name, std::string_view bytes) const {
  fs::path file = path_ / name;
  fs::create_directories(file.parent_path());
  std::ofstream stream(file, std::ios::binary);
  stream << bytes << std::flush;
  require(stream.good(), "TempFolder: cannot write {}", file.string());
  return file;
}

std::string contents_of(const fs::path& file) {
  const std::ifstream stream(file, std::ios::binary);
  require(stream.good(), "contents_of: cannot read {}", file.string());
  std::ostringstream bytes;
  bytes << stream.rdbuf();
  return bytes.str();
}

fs::path test_data(const fs::path& name) {
  const char* folder = std::getenv("BACKSPOOL_TEST_DATA");
  if (folder == nullptr || *folder == '\0') return {};
  return fs::absolute(folder) / name;
}

}  // namespace backspool
