// A table of options as text, for --help and for Python's docstrings.
#pragma once

#include <set>
#include <string>

#include "runs/settings/options.h"

namespace backspool {

enum class Spelling : uint8_t { flags, keywords };

/// A paragraph for each heading but those `left_out`: "Options" first, and then in their order.
std::string help_for(const Options& options, Spelling spelling,
                     const std::set<std::string>& left_out = {});

/// The same options for programs to read, as a JSON object on each line.
std::string help_as_json(const Options& options, const std::set<std::string>& left_out = {});

}  // namespace backspool
