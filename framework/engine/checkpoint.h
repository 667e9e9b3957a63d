// Checkpoint folders, which are replaced so that a crash at any moment leaves a whole one.
//
// The new version is written beside the old one and synced. Then the old one is renamed, the new
// one takes its place, and the old one is removed. Only plain renames are needed, as on NFS.
#pragma once

#include <functional>

#include "framework/data/files.h"
#include "framework/distributed/mesh.h"

namespace backspool {

/// `write` fills the empty folder that it is given, and syncs its files. A manifest of their
/// checksums is added. Files that the old manifest does not list are the user's, and are kept.
/// No rank returns before the new version is in place.
void replace_checkpoint(const fs::path& folder, const Group& ranks,
                        const std::function<void(const fs::path&)>& write);

/// If the folder holds a model, gives it an unused name, with a note.
void set_aside(const fs::path& folder);

/// `folder`, or where its contents are if a crash came between the two renames.
fs::path current_version(const fs::path& folder);

/// Whether the folder has a manifest.
bool is_checkpoint(const fs::path& folder);

/// Refuses a checkpoint in which a file is missing or has changed, or whose format is too new.
/// Unless `whole`, only the model's weights, config and tokenizer are checked.
void verify_checkpoint(const fs::path& folder, bool whole);

/// Removes the files that the manifest lists, and the folder if that empties it.
void remove_checkpoint(const fs::path& folder);

}  // namespace backspool
