#include "cli/commands.h"
#include "cli/console.h"
#include "framework/io/json_writer.h"
#include "runs/evaluation/evaluation.h"

namespace backspool::cli {

void eval_command(const Invocation& invocation) {
  std::vector<std::string> names;
  EvalOptions wanted;
  Runtime runtime;
  bool json = false;
  Options options;
  options.add("model", &names, "a model; repeat it to compare several").alias("m").alias("out_dir");
  wanted.add_options(options);
  runtime.add_options(options);
  options.add("json", &json, "print a JSON object for each model");
  invocation.parse(options);
  if (names.empty()) refuse("name a model with -m");

  size_t width = 5;
  for (const std::string& name : names) width = std::max(width, name.size());
  evaluate_each(names, wanted, runtime, [&](size_t index, const Scores& scores) {
    JsonValue object = {{"model", names[index]}, {"task", wanted.task}};
    std::string heading = fmt::format("{:<{}}", "model", width),
                row = fmt::format("{:<{}}", names[index], width);
    for (const auto& [name, value, is_count] : scores.all) {
      object[name] = is_count ? JsonValue(static_cast<int64_t>(value)) : JsonValue(value);
      heading += fmt::format("  {:>13}", name);
      row +=
          fmt::format("  {:>{}.{}f}", value, std::max<size_t>(name.size(), 13), is_count ? 0 : 4);
    }
    print_result(json ? json_line(object) : (index == 0 ? heading + "\n" : "") + row + "\n");
  });
}

}  // namespace backspool::cli
