#include "cli/commands.h"
#include "cli/console.h"
#include "framework/core/error.h"
#include "framework/io/json_writer.h"
#include "runs/exporting/export_options.h"

namespace backspool::cli {

void export_command(const Invocation& invocation) {
  std::string name, out;
  ExportOptions wanted;
  bool json = false;
  Options options;
  options.add("model", &name, "a model or an adapter").alias("m");
  options.add("out", &out, "the folder to write, or a file that ends in .gguf").alias("o");
  wanted.add_options(options);
  options.add("json", &json, "print a JSON object");
  invocation.parse(options);
  if (name.empty() || out.empty())
    refuse("name a model with -m, and a new folder or .gguf file with -o");
  const DeferredSignals signals;  // So that what is unfinished is removed.
  export_model(name, out, wanted);
  print_result(json ? json_line({{"model", name}, {"out", out}}) : fmt::format("wrote {}\n", out));
}

}  // namespace backspool::cli
