#include "runs/datasets/data_spec.h"

#include <algorithm>

#include "framework/core/error.h"
#include "runs/settings/config_file.h"
#include "runs/settings/data_keys.h"

namespace backspool {

DataSpec DataSpec::of_run(Settings saved) {
  DataSpec spec;
  Options options;
  spec.add_split_options(options);
  spec.add_input_options(options);
  options.add("vocab_size", &spec.vocab_size, "").at_least(1);
  options.add("block_size", &spec.block_size, "").at_least(1);
  options.add("seed", &spec.seed, "");
  std::erase_if(saved, [&](const Setting& s) { return options.find(s.key) == nullptr; });
  options.apply(saved);
  spec.resolve_datasets();
  return spec;
}

void DataSpec::add_split_options(Options& options) {
  const Heading data(options, "Data");
  options
      .add("val_fraction", &val_fraction,
           "the tail of each entry that validates, without val_dataset")
      .at_least(0)
      .below(1);
  options.add("dataset_weights", &dataset_weights,
              "each entry's share of the sequences [its share of the data]");
}

void DataSpec::add_input_options(Options& options) {
  const Heading inputs(options, "Data");
  options.add("dataset", &dataset, "files, folders, patterns or URLs of text, records or tokens");
  const Heading validation(options, "Validation");
  options.add("val_dataset", &val_dataset, "files, folders, patterns or URLs to validate on");
  add_data_options(data_rules, options);
  add_conversation_options(data_rules, chat_template, options);
  const Heading tokens(options, "Data");
  options.add("tokenizer", &tokenizer, "char, byte, bpe, a tokenizer.json or a model [char]");
}

void DataSpec::resolve_datasets() {
  dataset = anchored(dataset);
  val_dataset = anchored(val_dataset);
  if (!dataset.empty()) entry_weights();
}

std::vector<double> DataSpec::entry_weights() const {
  std::vector<double> weights;
  for (const std::string& list : dataset_weights) {
    for (const std::string& number : split_list(list)) {
      Option{.name = "dataset_weights", .field = &weights.emplace_back(), .least = 0, .most = 1e15}
          .set({"dataset_weights", {number}});
    }
  }
  if (!weights.empty() && weights.size() != dataset.size()) {
    refuse("dataset_weights has {} numbers, and dataset has {} entries; give one for each",
           weights.size(), dataset.size());
  }
  if (!weights.empty() && std::ranges::max(weights) == 0)
    refuse("dataset_weights are all 0; raise one");
  return weights;
}

}  // namespace backspool
