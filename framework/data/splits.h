// The split that a file's name says it is of, by the words that `datasets` knows.
#pragma once

#include <cstdint>

#include "framework/io/files.h"

namespace backspool {

enum class Split : uint8_t { unnamed, training, validation, test };

/// By the file's own name, or else by that of the nearest folder in `path` that says.
Split split_named_by(const fs::path& path);

}  // namespace backspool
