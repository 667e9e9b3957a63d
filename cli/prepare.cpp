#include "runs/prepare.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "framework/data/json_writer.h"

namespace backspool::cli {

void prepare_command(const Invocation& invocation) {
  PrepareOptions wanted;
  Runtime runtime;
  bool json = false;
  Options options;
  wanted.add_options(options);
  options.add("json", &json, "print a JSON object");
  runtime.add_thread_option(options);
  const std::vector<std::string> inputs = invocation.parse(options, 1, SIZE_MAX);
  const auto [tokens, bytes, seconds] = prepare(inputs, wanted, runtime);
  print_result(json ? json_line({{"tokens", tokens}, {"bytes", bytes}, {"seconds", seconds}})
                    : fmt::format("{} tokens from {} of text in {:.2f} s, in {}\n",
                                  format_count(tokens), format_bytes(bytes), seconds,
                                  wanted.out_dir));
}

}  // namespace backspool::cli
