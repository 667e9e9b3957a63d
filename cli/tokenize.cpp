#include <fmt/ranges.h>

#include "cli/commands.h"
#include "cli/common/runtime.h"
#include "cli/common/sampling.h"
#include "framework/core/console.h"
#include "framework/data/text.h"

namespace backspool::cli {

void tokenize_command(const Invocation& invocation) {
  std::string name, text, file;
  bool decode = false, no_special = false, json = false;
  Runtime runtime;
  Options options;
  options.add("model", &name, "a model, a tokenizer.json, or byte").alias("m").alias("tokenizer");
  options.add("prompt", &text, "the text, or with --decode the ids").alias("p");
  options.add("file", &file, "a file that holds them [standard input]").alias("f");
  options.add("decode", &decode, "turn ids into text");
  options.add("no_special", &no_special, "add no BOS or EOS");
  options.add("json", &json, "print a JSON object");
  runtime.add_options(options);
  invocation.parse(options);
  if (name.empty()) refuse("name a model or a tokenizer.json with -m");
  if (options.is_given("prompt") && !file.empty())
    refuse("give the text with -p or with -f, not both");

  const auto tokenizer = find_tokenizer(name);
  if (!options.is_given("prompt")) {
    text = read_prompt_file(file.empty() ? "-" : file, {.any_bytes = true, .keep_line_ends = true});
  }
  if (!decode) {
    if (valid_length(text) < text.size() && !tokenizer->takes_any_bytes()) {
      note("note: byte {} is not UTF-8; such bytes are encoded one by one", valid_length(text) + 1);
    }
    std::vector<int32_t> ids;
    try {
      ids = tokenizer->encode(text, !no_special);
    } catch (const UnknownCharacter& error) {
      refuse_character(text, error);
    }
    return print_result(json ? JsonObject().add("ids", ids).line()
                             : fmt::format("{}\n", fmt::join(ids, " ")));
  }
  const std::vector<int32_t> ids = parse_ids(text);
  for (const int32_t id : ids) {
    if (id >= tokenizer->size())
      refuse("token id {} is past the vocabulary of {}", id, tokenizer->size());
  }
  print_result(json ? JsonObject().add("text", tokenizer->decode(ids)).line()
                    : tokenizer->decode(ids) + "\n");
}

}  // namespace backspool::cli
