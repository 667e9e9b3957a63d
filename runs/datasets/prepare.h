// Tokenizing a corpus once, into token files.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "framework/data/rules.h"
#include "runs/settings/runtime.h"

namespace backspool {

struct PrepareOptions {
  std::string tokenizer, out_dir;
  std::optional<int64_t> vocab_size;
  bool overwrite = false;
  DataRules data_rules;

  void add_options(Options& options);
};

struct Prepared {
  int64_t tokens = 0, bytes = 0, files = 0, documents = 0;
  double seconds = 0;
};

Prepared prepare(const std::vector<std::string>& inputs, const PrepareOptions& options,
                 const Runtime& runtime);

}  // namespace backspool
