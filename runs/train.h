// Training a model, from scratch or further.
#pragma once

#include <cstdint>
#include <filesystem>

#include "framework/core/observer.h"
#include "runs/settings.h"

namespace backspool {

struct FinishedRun {
  std::string out_dir;  ///< `load` takes it.
  int64_t step = 0;
  double best_val_loss = 0;  ///< NaN if nothing was validated.
  double seconds = 0;        ///< Those before a resume too.
};

/// A YAML file's settings, and then `overrides`. Its `out_dir` is by default `out/<its name>`.
Settings read_config(const std::filesystem::path& file, const Settings& overrides = {});

/// `settings` are a config's keys, and `out_dir` is by default `out/run`. Bad input is refused
/// before anything is written. A stop saves the run, and throws Stopped.
FinishedRun train(const Settings& settings, const Control& control = {});

}  // namespace backspool
