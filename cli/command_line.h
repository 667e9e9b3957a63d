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

/// Splits them without applying them. A list that is named twice gets both values. It also gets the
/// words after its value, as a shell's pattern leaves them, unless they are needed as operands.
CommandLine split_arguments(const Options& options, const std::vector<std::string>& arguments,
                            size_t least_operands, size_t most_operands);

}  // namespace backspool::cli
