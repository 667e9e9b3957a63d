// Files. A failure to read is bad input, and a failure to write is an Error; both name the file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace backspool {

namespace fs = std::filesystem;

/// An open file descriptor.
class File {
 public:
  static File open(const fs::path& path);
  /// Opens for reading and writing, and creates the file if it is missing.
  static File edit(const fs::path& path, int extra_flags = 0);
  /// The same, emptied.
  static File create(const fs::path& path);
  /// In the system's folder for them. It has no name there, and is gone once it is closed.
  static File temporary();

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  const fs::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  int64_t size() const;

  /// The next bytes, fewer only at the end. It works on pipes.
  std::string read(int64_t bytes);
  /// Throws if the file ends first.
  void read_at(int64_t offset, void* to, int64_t bytes) const;
  void write_at(int64_t offset, const void* from, int64_t bytes) const;
  void append(std::string_view bytes) const { write_at(size(), bytes.data(), std::ssize(bytes)); }
  void resize(int64_t bytes) const;
  /// Waits until what was written is on the disk.
  void sync() const;
  /// Takes an exclusive lock, which ends with this File or with the process.
  bool try_lock() const;
  void lock() const;

 private:
  File(fs::path path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}
  void check_written(bool succeeded) const;

  fs::path path_;
  int descriptor_;
};

/// A whole file, mapped read-only.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return bytes_; }
  /// Takes the pages read so far out of this process's resident memory.
  void release_pages() const;

 private:
  std::string_view bytes_;
};

/// Ends the name of a file or folder until it is whole. No user would choose it for a backup.
constexpr const char* kBeingWritten = ".being-written";

/// Like fs::status, for a path that input may have named. One that cannot be looked up, because a
/// name is too long or links form a loop, is refused.
fs::file_status status_of(const fs::path& path);
inline bool is_present(const fs::path& path) { return fs::exists(status_of(path)); }

std::string read_file(const fs::path& path);
/// Replaces a file in one step, so that a reader or a crash finds the old one or the new one.
void write_file(const fs::path& path, std::string_view bytes);
void make_folder(const fs::path& folder);
/// Makes a folder's entries durable.
void sync_folder(const fs::path& folder);
/// Free space on the disk that holds `path`, which need not exist yet.
int64_t free_disk_bytes(const fs::path& path);
/// Refuses to begin an output of this size there, if it would not fit.
void check_room(const fs::path& path, int64_t bytes);

/// Replaces a leading `~` with the home folder.
fs::path expand_home(std::string_view path);
/// An environment variable; empty if it is not set.
std::string environment(const char* name);

/// XXH3's 64 bits.
uint64_t checksum(std::string_view bytes, uint64_t seed = 0);
/// Of the bytes that are still to be read.
uint64_t checksum_of(File& file);

/// Refuses a file that is only a Git LFS pointer, given its first bytes.
void refuse_lfs_pointer(const fs::path& path, std::string_view start);

}  // namespace backspool
