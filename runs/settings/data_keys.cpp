#include "runs/settings/data_keys.h"

#include "framework/data/format.h"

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
  options.add("prompt_field", &rules.prompt_fields,
              "the field with a user's turn, or several to join [prompt]");
  options.add("completion_field", &rules.completion_field, "the field with its reply [completion]");
  options.add("chat_template", &chat_template,
              "a Jinja file, chatml, a model or none [the model's]");
  options.add("trust_special_tokens", &rules.trusts_special_tokens,
              "a special token that is typed in a message becomes that token");
  options
      .add("train_on", &rules.train_on, "the loss mask: which tokens of a conversation are learnt")
      .one_of({"replies", "all"});
}

}  // namespace backspool
