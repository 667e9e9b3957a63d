#include <fmt/ranges.h>

#include "cli/commands.h"
#include "cli/console.h"
#include "framework/data/json_writer.h"
#include "framework/data/text.h"
#include "runs/inference/sampling.h"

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
    const std::vector<int32_t> ids = encode_prompt(*tokenizer, text, !no_special);
    return print_result(json ? json_line({{"ids", ids}})
                             : fmt::format("{}\n", fmt::join(ids, " ")));
  }
  const std::string decoded = decode_ids(*tokenizer, parse_ids(text));
  print_result(json ? json_line({{"text", decoded}}) : decoded + "\n");
}

}  // namespace backspool::cli
