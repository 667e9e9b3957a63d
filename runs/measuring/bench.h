// Times the trainer and the scheduler on random weights and tokens.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "framework/backends/profile.h"
#include "runs/settings/options.h"

namespace backspool {

struct BenchOptions {
  bool profile = false;
  std::optional<int64_t> prompt_tokens, context, new_tokens, top_k, adapters;
  int64_t num_samples = 1, clients = 64, rounds = 5;
  double top_p = 1;
  std::string schemas, schema_tokenizer;

  void add_options(Options& options);
};

struct BenchResults {
  std::vector<std::pair<std::string, double>> figures;
  std::vector<Profile::Row> profile;
  std::string device;
};

/// `job` is train, infer or serve, `name` is a workload, and `overrides` are keys of a training
/// config.
BenchResults bench(const std::string& job, const std::string& name, const Settings& overrides,
                   const BenchOptions& options);

}  // namespace backspool
