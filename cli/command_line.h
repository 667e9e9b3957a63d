// A table of options as a command line spells it.
#pragma once

#include <string>
#include <vector>

#include "runs/settings/options.h"

namespace backspool::cli {

struct CommandLine {
  Settings settings;
  std::vector<std::string> operands;
};

/// Splits them without applying them. A list that is named twice gets both values.
CommandLine split_arguments(const Options& options, const std::vector<std::string>& arguments);

std::string help_for(const Options& options);

}  // namespace backspool::cli
