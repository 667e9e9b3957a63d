#pragma once

#include <string>

#include "runs/settings/runtime.h"

namespace backspool {

struct ExportOptions {
  std::string weights;
  Runtime runtime{.device = "cpu"};

  void add_options(Options& options);
};

void export_model(const std::string& name, const std::string& out, const ExportOptions& options);

}  // namespace backspool
