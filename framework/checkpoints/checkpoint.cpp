#include "framework/checkpoints/checkpoint.h"

#include <sys/stat.h>
#include <unistd.h>

#include <set>
#include <utility>

#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/distributed/world.h"
#include "framework/io/json.h"
#include "framework/io/json_writer.h"

namespace backspool {
namespace {

constexpr const char* kManifest = "backspool.json";
constexpr const char* kReplaced = ".being-replaced";
constexpr const char* kRemoved = ".being-removed";
constexpr int64_t kFormatVersion = 1;

fs::path beside(const fs::path& folder, const std::string& suffix) {
  return (folder.has_filename() ? folder : folder.parent_path()).string() + suffix;
}

std::string digest_of(File& file) { return fmt::format("{:016x}", checksum_of(file)); }

/// A copy, as renaming or removing entries would disturb a walk.
std::set<fs::path> entries_of(const fs::path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

void write_manifest(const fs::path& folder) {
  JsonValue files = JsonValue::object();
  for (const fs::path& path : entries_of(folder)) {
    File file = File::open(path);
    files[path.filename().string()] = {{"bytes", file.size()}, {"xxh3", digest_of(file)}};
  }
  write_file(folder / kManifest, json_file({{"format_version", kFormatVersion}, {"files", files}}));
}

/// Unlike `is_present`, true of a link that leads nowhere.
bool is_taken(const fs::path& name) { return fs::exists(fs::symlink_status(name)); }

bool is_read_only(const fs::path& folder) {
  return (fs::status(folder).permissions() & fs::perms::owner_write) == fs::perms::none ||
         access(folder.c_str(), W_OK) != 0;
}

/// Whether a save may remove the files in it.
bool is_replaceable(const fs::path& folder) {
  return !fs::is_symlink(folder) && is_checkpoint(folder) && !is_read_only(folder);
}

/// Leaves only the user's files.
void remove_listed(const fs::path& folder) {
  Json files;
  try {
    files = Json::read_if_present(folder / kManifest)["files"];
  } catch (const InputError&) {  // A damaged manifest lists nothing.
    files = {};
  }
  for (const fs::path& file : entries_of(folder)) {
    if (files.has(file.filename().string())) fs::remove(file);
  }
  fs::remove(folder / kManifest);
}

fs::path unused_name(const fs::path& name) {
  fs::path unused = name;
  for (int i = 1; is_taken(unused); ++i) unused = beside(name, fmt::format(".earlier{}", i));
  return unused;
}

/// Moves what was at `name` to a name beside it.
void keep(const fs::path& version, const fs::path& name) {
  const fs::path aside = unused_name(name);
  fs::rename(version, aside);
  note("note: what was in {} is now in {}", name.filename().string(), aside.filename().string());
}

/// Removes a version that has left its name, and moves the user's files from it into `heir`. Of a
/// link, only the link goes. One that is read-only is kept.
void retire(const fs::path& old, const fs::path& heir) {
  if (!is_taken(old)) return;
  if (!fs::is_symlink(old)) {
    if (!fs::is_directory(old) || is_read_only(old)) return keep(old, heir);
    remove_listed(old);
    for (const fs::path& file : entries_of(old)) {
      fs::create_directory(heir);
      fs::rename(file, unused_name(heir / file.filename()));
    }
  }
  fs::remove(old);
}

/// Tells one save of the first of these folders that holds a checkpoint from any other.
std::string version_among(std::span<const fs::path> folders) {
  for (const fs::path& folder : folders) {
    // A save may end between the first two looks.
    for (const fs::path& place : {folder, beside(folder, kReplaced), folder}) {
      try {
        if (is_checkpoint(place)) return place.string() + read_json_text(place / kManifest);
      } catch (
          const InputError&) {  // It has just gone, or whoever reads it will say what is wrong.
        continue;
      }
    }
  }
  return "";
}

}  // namespace

void recover_checkpoint(const fs::path& folder) {
  const fs::path old = beside(folder, kReplaced);
  fs::remove_all(beside(folder, kBeingWritten));
  if (is_taken(old) && !is_taken(folder)) fs::rename(old, folder);
  retire(old, folder);
  retire(beside(folder, kRemoved), folder);
}

int64_t reclaimable_bytes(const fs::path& folder) {
  int64_t total = 0;
  for (const char* suffix : {"", kBeingWritten, kReplaced, kRemoved}) {
    const fs::path version = beside(folder, suffix);
    if (*suffix == '\0' ? !is_replaceable(version) : fs::is_symlink(version)) continue;
    std::error_code gone;
    for (const auto& entry : fs::directory_iterator(version, gone)) {
      struct stat status {};
      // A file that was being written may have holes, and one with another link stays.
      if (lstat(entry.path().c_str(), &status) == 0 && status.st_nlink == 1)
        total += std::min<int64_t>(status.st_size, status.st_blocks * 512);
    }
  }
  return total;
}

void replace_checkpoint(const fs::path& folder, const Group& ranks,
                        const std::function<void(const fs::path&)>& write) {
  if (ranks.is_first()) {
    recover_checkpoint(folder);
    if (!is_checkpoint(folder)) set_aside(folder);
  }
  const fs::path fresh = beside(folder, kBeingWritten);
  try {
    if (ranks.is_first()) fs::create_directories(fresh);
    ranks.barrier();
    write(fresh);
    ranks.barrier();
    if (ranks.is_first()) {
      write_manifest(fresh);
      sync_folder(fresh);
    }
  } catch (...) {
    std::error_code ignored;
    if (ranks.size() == 1) fs::remove_all(fresh, ignored);  // Other ranks may still be writing.
    throw;
  }
  if (ranks.is_first()) {
    if (fs::is_symlink(folder)) {
      note("note: {} is no longer a link; {} is left as it was", folder.filename().string(),
           fs::read_symlink(folder).string());
    }
    if (is_taken(folder)) fs::rename(folder, beside(folder, kReplaced));
    fs::rename(fresh, folder);
    sync_folder(folder.parent_path());
    recover_checkpoint(folder);
  }
  ranks.barrier();  // A rank that went on to exit would end the first before it was done.
}

bool holds_model(const fs::path& folder) {
  return is_present(folder / "config.json") || is_present(folder / "adapter_config.json");
}

void set_aside(const fs::path& folder) {
  recover_checkpoint(folder);
  if (holds_model(folder)) keep(folder, folder);
}

fs::path current_version(const fs::path& folder) {
  return !is_present(folder) && is_present(beside(folder, kReplaced)) ? beside(folder, kReplaced)
                                                                      : folder;
}

bool is_checkpoint(const fs::path& folder) { return is_present(folder / kManifest); }

void read_steadily(std::span<const fs::path> folders, const std::function<void()>& read) {
  for (;; check_stop()) {
    const std::string version = version_among(folders);
    try {
      read();
    } catch (const std::runtime_error&) {
      if (version_among(folders) == version) throw;
      continue;
    }
    if (version_among(folders) == version) return;
  }
}

CheckpointFiles::CheckpointFiles(const fs::path& folder, bool whole) : whole_(whole) {
  const Json manifest = Json::read(folder / kManifest);
  if (manifest["format_version"].integer(1, INT32_MAX) > kFormatVersion) {
    manifest["format_version"].refuse_value("a newer Backspool wrote it");
  }
  if (placement().rank > 0) return;  // One rank reads it all for the others.
  for (const auto& [name, entry] : manifest["files"].members()) {
    const bool defines_model = name.starts_with("model") || name.starts_with("adapter_") ||
                               name == "config.json" || name == "tokenizer.json";
    if (!whole && !defines_model) continue;
    const fs::path path = folder / fs::path(name).filename();
    if (!fs::is_regular_file(status_of(path))) refuse_damage(path, "it is missing");
    File file = File::open(path);
    if (file.size() < entry["bytes"].integer(0, INT64_MAX)) refuse_damage(path, "it is truncated");
    files_.emplace_back(std::move(file), entry["xxh3"].string());
  }
}

void CheckpointFiles::verify() {
  for (auto& [file, digest] : std::exchange(files_, {})) {
    if (digest_of(file) != digest) refuse_damage(file.path(), "its checksum has changed");
  }
}

void CheckpointFiles::refuse_damage(const fs::path& file, std::string_view fault) const {
  refuse("{} is damaged: {}; restore it from a copy{}", file.string(), fault,
         whole_ ? ", or start anew from best/ with init_from"
                : ", or if you changed it, delete backspool.json beside it");
}

void remove_checkpoint(const fs::path& folder) {
  recover_checkpoint(folder);
  if (!fs::is_symlink(folder) && !is_replaceable(folder)) return;
  // Renamed first, so that a crash cannot leave half of a checkpoint under its own name.
  fs::rename(folder, beside(folder, kRemoved));
  recover_checkpoint(folder);
}

}  // namespace backspool
