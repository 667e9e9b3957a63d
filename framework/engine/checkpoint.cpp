#include "framework/engine/checkpoint.h"

#include <set>

#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/data/json.h"
#include "framework/data/json_writer.h"
#include "framework/distributed/world.h"

namespace backspool {
namespace {

constexpr const char* kManifest = "backspool.json";
constexpr const char* kReplaced = ".being-replaced";
constexpr int64_t kFormatVersion = 1;

fs::path beside(const fs::path& folder, const std::string& suffix) {
  return (folder.has_filename() ? folder : folder.parent_path()).string() + suffix;
}

std::string digest_of(const fs::path& file) {
  return fmt::format("{:016x}", checksum_of_file(file));
}

/// A copy, as renaming or removing entries would disturb a walk.
std::set<fs::path> entries_of(const fs::path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

void write_manifest(const fs::path& folder) {
  JsonValue files = JsonValue::object();
  for (const fs::path& file : entries_of(folder))
    files[file.filename().string()] = {{"bytes", fs::file_size(file)}, {"xxh3", digest_of(file)}};
  write_file(folder / kManifest, json_file({{"format_version", kFormatVersion}, {"files", files}}));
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

/// Finishes or undoes a replacement that was cut short.
void recover(const fs::path& folder) {
  const fs::path old = beside(folder, kReplaced);
  fs::remove_all(beside(folder, kBeingWritten));
  if (!is_present(old)) return;
  if (!is_present(folder)) return fs::rename(old, folder);
  remove_listed(old);
  for (const fs::path& file : entries_of(old)) {
    if (!is_present(folder / file.filename())) fs::rename(file, folder / file.filename());
  }
  fs::remove_all(old);
}

}  // namespace

void replace_checkpoint(const fs::path& folder, const Group& ranks,
                        const std::function<void(const fs::path&)>& write) {
  if (ranks.is_first()) {
    recover(folder);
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
    if (is_present(folder)) fs::rename(folder, beside(folder, kReplaced));
    fs::rename(fresh, folder);
    sync_folder(folder.parent_path());
    recover(folder);
  }
  ranks.barrier();  // A rank that went on to exit would end the first before it was done.
}

void set_aside(const fs::path& folder) {
  recover(folder);
  if (!is_present(folder / "config.json")) return;
  fs::path aside;
  for (int i = 1; aside.empty() || is_present(aside); ++i)
    aside = beside(folder, fmt::format(".earlier{}", i));
  fs::rename(folder, aside);
  note("note: the model that was in {} is now in {}", folder.string(), aside.string());
}

fs::path current_version(const fs::path& folder) {
  return !is_present(folder) && is_present(beside(folder, kReplaced)) ? beside(folder, kReplaced)
                                                                      : folder;
}

bool is_checkpoint(const fs::path& folder) { return is_present(folder / kManifest); }

void verify_checkpoint(const fs::path& folder, bool whole) {
  const Json manifest = Json::read(folder / kManifest);
  if (manifest["format_version"].integer(1, INT32_MAX) > kFormatVersion) {
    manifest["format_version"].refuse_value("a newer Backspool wrote it");
  }
  if (placement().rank > 0) return;  // One rank reads it all for the others.
  for (const auto& [name, entry] : manifest["files"].members()) {
    const bool defines_model =
        name.starts_with("model") || name == "config.json" || name == "tokenizer.json";
    if (!whole && !defines_model) continue;
    const fs::path file = folder / fs::path(name).filename();
    const auto bytes = static_cast<uintmax_t>(entry["bytes"].integer(0, INT64_MAX));
    const char* fault = !fs::is_regular_file(status_of(file))       ? "it is missing"
                        : fs::file_size(file) < bytes               ? "it is truncated"
                        : digest_of(file) != entry["xxh3"].string() ? "its checksum has changed"
                                                                    : nullptr;
    if (fault != nullptr) {
      refuse("{} is damaged: {}; restore it from a copy{}", file.string(), fault,
             whole ? ", or start anew from best/ with init_from"
                   : ", or if you changed it, delete backspool.json beside it");
    }
  }
}

void remove_checkpoint(const fs::path& folder) {
  recover(folder);
  if (!is_checkpoint(folder)) return;
  // Renamed first, so that a crash cannot leave half of a checkpoint under its own name.
  const fs::path doomed = beside(folder, ".being-removed");
  fs::remove_all(doomed);
  fs::rename(folder, doomed);
  remove_listed(doomed);
  if (fs::is_empty(doomed)) {
    fs::remove(doomed);
  } else {
    fs::rename(doomed, folder);
  }
}

}  // namespace backspool
