#pragma once

#include <string>
#include <vector>

#include "runs/loading/run_state.h"

namespace backspool {

/// How a sweep's run ended. It is the run's result.json, the last file written.
struct Outcome {
  static constexpr const char* kFile = "result.json";
  static constexpr const char *kFinished = "ok", *kDiverged = "diverged",
                              *kOutOfMemory = "out_of_memory";

  std::string status;   ///< Empty if the run has not ended.
  std::string message;  ///< Why it failed.
  std::string device;
  double tokens_per_s = RunState::kNone, seconds = RunState::kNone;
  std::vector<std::string> samples;
  std::string data_fingerprint, model_fingerprint, sampling_fingerprint;
  int64_t extended_from = 0;  ///< The length that it was first planned for, if it has outgrown it.
  int64_t drawn_tokens = 0;   ///< Of its own replies with their prompts, if it learns from those.

  static Outcome read(const fs::path& run_dir);
  void write(const fs::path& run_dir) const;
};

}  // namespace backspool
