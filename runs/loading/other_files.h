// The files of a model that also sees or hears, such as its processor's, which each save takes
// along.
#pragma once

#include <map>
#include <string>

#include "framework/io/files.h"

namespace backspool {

/// By name: all in the folder but weights, hidden files, and what a save writes itself.
std::map<std::string, std::string> read_other_files(const fs::path& folder);

}  // namespace backspool
