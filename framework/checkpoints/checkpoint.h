// Checkpoint folders, which are replaced so that a crash at any moment leaves a whole one.
//
// The new version is written beside the old one and synced. Then the old one is renamed, the new
// one takes its place, and the old one is removed. Only plain renames are needed, as on NFS.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "framework/distributed/mesh.h"
#include "framework/io/files.h"

namespace backspool {

/// `write` fills the empty folder that it is given, and syncs its files. A manifest of their
/// checksums is added. Files that the old manifest does not list are the user's, and are kept.
/// A read-only version is set aside, and what a link leads to is never touched.
/// No rank returns before the new version is in place.
void replace_checkpoint(const fs::path& folder, const Group& ranks,
                        const std::function<void(const fs::path&)>& write);

/// Finishes or undoes a replacement or a removal that was cut short.
void recover_checkpoint(const fs::path& folder);

/// The disk space that recovering and then replacing the checkpoint would give back.
int64_t reclaimable_bytes(const fs::path& folder);

/// Whether the folder has the config of a model or of an adapter.
bool holds_model(const fs::path& folder);

/// If the folder holds a model, gives it an unused name, with a note.
void set_aside(const fs::path& folder);

/// `folder`, or where its contents are if a crash came between the two renames.
fs::path current_version(const fs::path& folder);

/// Whether the folder has a manifest.
bool is_checkpoint(const fs::path& folder);

/// For a checkpoint that a live run may replace: calls `read` until the first of `folders` that
/// holds one has stayed the same throughout. `read` should only open files and read small ones.
void read_steadily(std::span<const fs::path> folders, const std::function<void()>& read);

/// A checkpoint's files, held open so that a save cannot take them away.
class CheckpointFiles {
 public:
  /// Refuses a missing file, or a format that is too new. Unless `whole`, it takes only the model's
  /// weights, config and tokenizer.
  CheckpointFiles(const fs::path& folder, bool whole);
  /// Refuses a file that has changed. It closes them.
  void verify();

 private:
  [[noreturn]] void refuse_damage(const fs::path& file, std::string_view fault) const;

  bool whole_;
  std::vector<std::pair<File, std::string>> files_;  ///< With the checksum that each should have.
};

inline void verify_checkpoint(const fs::path& folder, bool whole) {
  CheckpointFiles(folder, whole).verify();
}

/// Removes the files that the manifest lists, and the folder if that empties it. Of a link, only
/// the link goes, and a read-only checkpoint stays.
void remove_checkpoint(const fs::path& folder);

}  // namespace backspool
