// Checkpoint folders, which are replaced so that a crash at any moment leaves a whole one.
//
// The new version is written to `<name>.new` and synced. Then `<name>` becomes `<name>.old`, the
// new one takes its place, and the old one is removed. Only plain renames are needed, as on NFS.
#pragma once

#include <functional>

#include "framework/data/files.h"
#include "framework/distributed/mesh.h"

namespace backspool {

/// `write` fills the empty folder that it is given, and syncs its files. A manifest of their
/// checksums is added. Files that the old manifest does not list are the user's, and are kept.
void replace_checkpoint(const fs::path& folder, const Group& ranks,
                        const std::function<void(const fs::path&)>& write);

/// `folder`, or where its contents are if a crash came between the two renames.
fs::path current_version(const fs::path& folder);

/// Whether the folder has a manifest.
bool is_checkpoint(const fs::path& folder);

/// Refuses a checkpoint in which a file is missing or has changed, or whose format is too new.
/// Unless `whole`, only the model's weights are checked.
void verify_checkpoint(const fs::path& folder, bool whole);

/// Removes the files that the manifest lists, and the folder if that empties it.
void remove_checkpoint(const fs::path& folder);

}  // namespace backspool
