#pragma once

#include <filesystem>
#include <vector>

#include "offload/parts.h"

namespace backspool::offload {

/// Keeps chunk i in folder i % folders, in a file that has no name and so ends with the process.
/// Its room is reserved at once. Reads and writes bypass the page cache where they can.
std::unique_ptr<StateStore> keep_on_disk(const std::vector<Chunk>& chunks,
                                         const std::vector<std::filesystem::path>& folders);

}  // namespace backspool::offload
