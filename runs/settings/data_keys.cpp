#include "runs/settings/data_keys.h"

#include <algorithm>

#include "framework/data/dataset/format.h"
#include "runs/settings/config_file.h"

namespace backspool {

void add_data_options(DataRules& rules, Options& options) {
  const Heading heading(options, "Data");
  options.add("data_format", &rules.format, "auto goes by each file's extension")
      .one_of(data_format_names());
  options.add("text_field", &rules.text_field, "the field or column with a record's text");
  options
      .add("add_bos", &rules.add_bos, "begin each document with BOS; auto is as the tokenizer does")
      .one_of({"auto", "true", "false"});
}

void add_conversation_options(DataRules& rules, std::string& chat_template, Options& options) {
  const Heading heading(options, "Conversations");
  options.add("prompt_field", &rules.prompt_field, "the field with a user's turn [prompt]");
  options.add("completion_field", &rules.completion_field, "the field with its reply [completion]");
  options.add("chat_template", &chat_template, "a Jinja file, or none [the model's]");
  options.add("train_on", &rules.train_on, "the tokens of a conversation that count")
      .one_of({"replies", "all"});
}

Settings with_data_rule(Settings saved) {
  if (std::ranges::count(saved, "data_rule", &Setting::key) == 0)
    saved.emplace_back("data_rule", 1);
  return saved;
}

Settings data_rule_of_runs_in(const fs::path& folder) {
  std::error_code missing;
  for (const fs::path& run : fs::directory_iterator(folder, missing)) {
    if (!fs::exists(run / "metrics.jsonl", missing) || !is_present(run / "config.yaml")) continue;
    const Settings saved = with_data_rule(read_config_file(run / "config.yaml").settings);
    return {*std::ranges::find(saved, "data_rule", &Setting::key)};
  }
  return {};
}

}  // namespace backspool
