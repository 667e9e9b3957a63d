// YAML config files.
#pragma once

#include <map>
#include <string>

#include "framework/io/files.h"
#include "runs/settings/options.h"

namespace backspool {

struct ConfigFile {
  /// Those of its bases first.
  Settings settings;
  /// The maps within it, `sweep` and `sample`, merged key by key with those of its bases.
  std::map<std::string, Settings> sections;
};

/// `file`, unless there is no such file and it is the name of a config that comes with Backspool.
fs::path find_config(const fs::path& file);

/// Of `find_config(file)`.
ConfigFile read_config_file(const fs::path& file);
/// `file` is for messages, and is where `base` starts from.
ConfigFile parse_config(const std::string& text, const fs::path& file);

/// The items of a list on the command line: "2,4" or "[2, 4]".
std::vector<std::string> split_list(const std::string& text);

/// The paths in such lists, made absolute so that a checkpoint finds them from any folder.
std::vector<std::string> anchored(const std::vector<std::string>& names);

std::string to_yaml(const Settings& settings);

}  // namespace backspool
