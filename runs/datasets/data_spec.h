// The keys of a run that decide its data.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "framework/data/rules.h"
#include "runs/settings/options.h"

namespace backspool {

struct DataSpec {
  std::vector<std::string> dataset, val_dataset;
  DataRules data_rules;
  std::vector<std::string> dataset_weights;
  double val_fraction = 0.1;
  std::string tokenizer, chat_template;
  std::optional<int64_t> vocab_size, block_size;
  int64_t seed = 1337;

  /// From the keys that a run has saved, of which the others are passed over.
  static DataSpec of_run(Settings saved);

  /// The keys that divide the data, which a resumed run keeps.
  void add_split_options(Options& options);
  /// The keys that name the data and say how it is read.
  void add_input_options(Options& options);
  /// Makes the paths absolute, and checks their weights.
  void resolve_datasets();
  /// `dataset_weights` as numbers; none if it is not set.
  std::vector<double> entry_weights() const;
};

}  // namespace backspool
