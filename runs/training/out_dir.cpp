#include "runs/training/out_dir.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "framework/checkpoints/checkpoint.h"
#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/io/text.h"

namespace backspool {

OutDir::OutDir(fs::path name) : name_(std::move(name)) { open(name_); }

OutDir::~OutDir() { close(descriptor_); }

void OutDir::open(const fs::path& folder) {
  const int opened = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (opened < 0) fail("cannot open the folder {}: {}", folder.string(), std::strerror(errno));
  if (const int old = std::exchange(descriptor_, opened); old >= 0) close(old);
}

bool OutDir::is_removed() const {
  struct stat status {};
  return fstat(descriptor_, &status) != 0 || status.st_nlink == 0;
}

void OutDir::replace_if_removed() {
  const auto rescue = [&](uint32_t number) {
    const fs::path plain = name_.has_filename() ? name_ : name_.parent_path();
    return fs::path(fmt::format("{}.rescued{}", plain.string(), number));
  };
  const Group world = Group::world();
  uint32_t number = 0;
  if (world.is_first() && is_removed()) {
    for (number = 1; !fs::create_directories(rescue(number));) ++number;
    note("note: {} has been removed, so checkpoints now go to {}", name_.string(),
         rescue(number).string());
  }
  number = world.from_first(number);
  if (number > 0) open(rescue(number));
}

void OutDir::within(const std::function<void(const fs::path&)>& work) const {
  const std::string held = fmt::format("/proc/self/fd/{}", descriptor_);
  const auto readable = [&](const std::exception& error) {
    std::error_code unknown;
    const bool has_moved = !fs::equivalent(held, name_, unknown);
    return replaced(error.what(), held, (has_moved ? fs::read_symlink(held) : name_).string());
  };
  try {
    work(held);
  } catch (const std::runtime_error& error) {
    if (std::string_view(error.what()).find(held) == std::string_view::npos) throw;
    throw Error(readable(error));
  }
}

void OutDir::save(const char* checkpoint, const std::function<void(const fs::path&)>& write) {
  replace_if_removed();
  within([&](const fs::path& folder) {
    replace_checkpoint(folder / checkpoint, Group::world(), write);
  });
}

void OutDir::update(const char* file, const std::function<void(const fs::path&)>& write) const {
  if (!is_removed()) within([&](const fs::path& folder) { write(folder / file); });
}

}  // namespace backspool
