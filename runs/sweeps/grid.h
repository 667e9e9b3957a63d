// The runs that a sweep file describes.
#pragma once

#include <string>
#include <vector>

#include "runs/generating/sampling.h"
#include "runs/settings/config_file.h"
#include "runs/training/plan.h"

namespace backspool {

struct SweepRun {
  std::string name;                 ///< Of its folder.
  std::vector<std::string> values;  ///< Of the swept keys, as they were written.
  Settings settings;
  Plan plan;
  GenerationRequest sampling;
};

struct Sweep {
  /// Plans every combination, so that a bad one is refused before the first starts.
  Sweep(const fs::path& file, const Settings& overrides, DataLoader& loader);

  /// If so, its runs compare by the byte and not by the token.
  bool mixes_tokenizers() const;

  std::string name;
  fs::path out_dir;
  std::vector<std::string> axes;  ///< The swept keys.
  std::vector<SweepRun> runs;
};

}  // namespace backspool
