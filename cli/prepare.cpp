#include "runs/datasets/prepare.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "framework/io/json_writer.h"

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
  const Prepared done = prepare(inputs, wanted, runtime);
  print_result(json ? json_line({{"tokens", done.tokens},
                                 {"bytes", done.bytes},
                                 {"seconds", done.seconds},
                                 {"files", done.files},
                                 {"documents", done.documents}})
                    : fmt::format("{} tokens from {} of text in {:.2f} s, in {}\n",
                                  format_count(done.tokens), format_bytes(done.bytes), done.seconds,
                                  wanted.out_dir));
}

}  // namespace backspool::cli
