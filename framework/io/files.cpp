#include "framework/io/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "framework/core/reporting.h"

namespace backspool {
namespace {

constexpr int64_t kReadAtOnce = 1 << 20;

[[noreturn]] void refuse_to_read(const fs::path& path) {
  refuse("cannot read {}: {}", path.string(), std::strerror(errno));
}

}  // namespace

File File::open(const fs::path& path) {
  File file(path, ::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (file.descriptor_ < 0) refuse_to_read(path);
  if (fs::is_directory(path)) refuse("{} is a folder, where a file is needed", path.string());
  return file;
}

File File::edit(const fs::path& path, int extra_flags) {
  File file(path, ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | extra_flags, 0666));
  file.check_written(file.descriptor_ >= 0);
  return file;
}

File File::create(const fs::path& path) { return edit(path, O_TRUNC); }

File File::temporary() {
  std::string name = fs::temp_directory_path() / "backspool-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  File file(name, descriptor);
  file.check_written(descriptor >= 0);
  fs::remove(name);
  return file;
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

int64_t File::size() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) refuse_to_read(path_);
  return status.st_size;
}

std::string File::read(int64_t bytes) {
  std::string text;
  int64_t done = 0;
  while (done < bytes) {
    if (done == std::ssize(text))
      text.resize(std::min(bytes, 16 * done + 4096));  // Most files are small.
    const ssize_t got = ::read(descriptor_, text.data() + done, text.size() - done);
    if (got == 0) break;
    if (got < 0 && errno != EINTR) refuse_to_read(path_);
    done += std::max<ssize_t>(got, 0);
  }
  text.resize(done);
  return text;
}

void File::read_at(int64_t offset, void* to, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t got =
        pread(descriptor_, static_cast<char*>(to) + done, bytes - done, offset + done);
    if (got == 0) fail("cannot read {}: it ends early, at byte {}", path_.string(), offset + done);
    if (got < 0 && errno != EINTR) fail("cannot read {}: {}", path_.string(), std::strerror(errno));
    done += std::max<ssize_t>(got, 0);
  }
}

void File::write_at(int64_t offset, const void* from, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t put =
        pwrite(descriptor_, static_cast<const char*>(from) + done, bytes - done, offset + done);
    check_written(put >= 0 || errno == EINTR);
    done += std::max<ssize_t>(put, 0);
  }
}

void File::resize(int64_t bytes) const { check_written(ftruncate(descriptor_, bytes) == 0); }

void File::sync() const { check_written(fsync(descriptor_) == 0); }

// A file system without locks counts as unlocked.
bool File::try_lock() const {
  return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

void File::lock() const { flock(descriptor_, LOCK_EX); }

void File::check_written(bool succeeded) const {
  if (!succeeded) fail("cannot write {}: {}", path_.string(), std::strerror(errno));
}

MappedFile::MappedFile(const fs::path& path) {
  const File file = File::open(path);
  const auto size = static_cast<size_t>(file.size());
  if (size == 0) return;
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (data == MAP_FAILED) refuse_to_read(path);
  bytes_ = {static_cast<const char*>(data), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::release_pages() const {
  madvise(const_cast<char*>(bytes_.data()), bytes_.size(), MADV_DONTNEED);
}

fs::file_status status_of(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (!fs::status_known(status))
    refuse("cannot use {}: {}; check the path", path.string(), error.message());
  return status;
}

std::string read_file(const fs::path& path) {
  File file = File::open(path);
  std::string bytes;
  for (std::string piece; !(piece = file.read(kReadAtOnce)).empty();) bytes += piece;
  return bytes;
}

void write_file(const fs::path& path, std::string_view bytes) {
  const File file = File::create(path.string() + kBeingWritten);
  file.append(bytes);
  file.sync();
  fs::rename(file.path(), path);
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) refuse("cannot make the folder {}: {}", folder.string(), error.message());
}

void sync_folder(const fs::path& folder) {
  const int descriptor =
      open(folder.empty() ? "." : folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  const int error = descriptor >= 0 && fsync(descriptor) == 0 ? 0 : errno;
  if (descriptor >= 0) close(descriptor);
  // Some file systems cannot sync a folder, and say so with EINVAL.
  if (error != 0 && error != EINVAL)
    fail("cannot sync {}: {}", folder.string(), std::strerror(error));
}

int64_t free_disk_bytes(const fs::path& path) {
  fs::path existing = fs::absolute(path);
  std::error_code ignored;
  while (!fs::exists(existing, ignored)) existing = existing.parent_path();
  return static_cast<int64_t>(fs::space(existing).available);
}

void check_room(const fs::path& path, int64_t bytes) {
  const int64_t room = free_disk_bytes(path);
  if (room >= bytes) return;
  refuse("the output needs {} of disk, and {} is free; make room, or choose another place",
         format_bytes(bytes), format_bytes(room));
}

fs::path expand_home(std::string_view path) {
  const std::string home = environment("HOME");
  if (home.empty() || (path != "~" && !path.starts_with("~/"))) return path;
  return home + std::string(path.substr(1));
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

uint64_t checksum(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

uint64_t checksum_of(File& file) {
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  for (std::string piece; !(piece = file.read(kReadAtOnce)).empty();) {
    XXH3_64bits_update(&state, piece.data(), piece.size());
  }
  return XXH3_64bits_digest(&state);
}

void refuse_lfs_pointer(const fs::path& path, std::string_view start) {
  if (start.starts_with("version https://git-lfs.github.com/spec/")) {
    refuse("{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository",
           path.string());
  }
}

}  // namespace backspool
